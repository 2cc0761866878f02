"""Context bipartite graph matching (CBGM; Li and Miao, 2021)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from person_search.data.datasets.base import PersonSearchDataset
from person_search.evaluation.results import Results
from person_search.structures import FloatArray, IntArray, People, box_iou, l2_normalize

SAME_PERSON_IOU = 0.5


class CBGMParams(NamedTuple):
    detections: int  # k1: the frames of this many top-ranked detections are rescored
    group_size: int  # k2: the query plus its context people


# The published settings for CUHK-SYSU and PRW.
FIXED_GALLERY = CBGMParams(10, 3)
WHOLE_GALLERY = CBGMParams(30, 4)


@dataclass(frozen=True)
class Context:
    """The other people in each query's frame, as up to k2 - 1 unit embeddings per query."""

    embeddings: list[FloatArray]
    params: CBGMParams

    @classmethod
    def from_queries(cls, queries: list[tuple[FloatArray, People]], params: CBGMParams) -> Self:
        """Build the context from each query's box (4,) and the detections in its frame."""
        count = params.group_size - 1
        return cls([_select_context(box, people, count) for box, people in queries], params)

    @classmethod
    def from_test_set(cls, results: Results, dataset: PersonSearchDataset) -> Self:
        queries = [
            (query.box, results.people[results.get_rows(query.frame)]) for query in dataset.queries
        ]
        return cls.from_queries(queries, FIXED_GALLERY if dataset.galleries else WHOLE_GALLERY)

    def rescore(
        self, similarities: FloatArray, query: int, results: Results, gallery_rows: IntArray
    ) -> None:
        """Update the `similarities` (N,) of query number `query` in place, within `gallery_rows`.

        In each top-ranked frame, the query and its context are assigned to the detections for the
        largest total similarity. The query's detection gets that matching's largest similarity.
        """
        from scipy.optimize import linear_sum_assignment  # slow to import

        order = np.argsort(-similarities[gallery_rows], kind="stable")
        top_rows = gallery_rows[order[: self.params.detections]]
        for frame in np.unique(results.frame[top_rows]).tolist():
            rows = results.get_rows(frame)
            context_similarities = self.embeddings[query] @ results.people.embeddings[rows].T
            weights = np.vstack([similarities[rows], context_similarities])
            members, detections = linear_sum_assignment(weights, maximize=True)
            if members[0] == 0:  # with too few detections, the query may be unassigned
                similarities[rows.start + detections[0]] = weights[members, detections].max()


def _select_context(query_box: FloatArray, people: People, count: int) -> FloatArray:
    others = people[box_iou(people.boxes, query_box) <= SAME_PERSON_IOU]
    return l2_normalize(others.embeddings[np.argsort(-others.scores, kind="stable")[:count]])
