"""Distillation of a teacher network's crop embeddings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import DistillationConfig
from person_search.models.base import BaseNetwork


class DistillationLoss(nn.Module):
    """Matches the teacher's embeddings, and the similarities among them within a batch."""

    def __init__(self, config: DistillationConfig, student_dim: int, teacher_dim: int) -> None:
        super().__init__()
        self.config = config
        self.projection: nn.Module = nn.Identity()
        if student_dim != teacher_dim:
            self.projection = nn.Linear(student_dim, teacher_dim, bias=False)

    def forward(self, embeddings: Tensor, teacher_embeddings: Tensor) -> dict[str, Tensor]:
        """Return the weighted losses between unit vectors (N, D) and (N, teacher D)."""
        config = self.config
        cosines = functional.cosine_similarity(self.projection(embeddings), teacher_embeddings)
        gram, teacher_gram = (rows @ rows.T for rows in (embeddings, teacher_embeddings))
        # A finite mask keeps the KL divergence's terms and gradients finite.
        diagonal = torch.eye(len(gram), dtype=torch.bool, device=gram.device)
        log_q, log_p = (
            (config.scale * similarities).masked_fill(diagonal, -1e4).log_softmax(1)
            for similarities in (gram, teacher_gram)
        )
        divergence = functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        return {
            "loss_distill_cosine": config.cosine_weight * (1 - cosines).mean(),
            "loss_distill_kl": config.kl_weight * divergence,
            "loss_distill_gram": config.gram_weight * functional.mse_loss(gram, teacher_gram),
        }


class Distiller(nn.Module):
    """A student network whose losses include a `DistillationLoss` on its crops."""

    def __init__(
        self, student: BaseNetwork, teacher: BaseNetwork, config: DistillationConfig
    ) -> None:
        super().__init__()
        self.student = student
        self.loss = DistillationLoss(config, student.embedder.dim, teacher.embedder.dim)
        # Not a submodule, so that `train()`, the optimiser and DDP do not affect the teacher.
        self._embed_with_teacher = teacher.eval().__call__

    def forward(self, *args: Any, crops: Tensor, labels: Tensor, **kwargs: Any) -> Any:
        """Take the student's arguments, and return its losses with the distillation losses."""
        with torch.no_grad():
            teacher_embeddings = functional.normalize(self._embed_with_teacher(crops=crops).float())
        return self.student(
            *args,
            crops=crops,
            labels=labels if self.loss.config.identity_losses else None,
            embedding_loss=partial(self.loss, teacher_embeddings=teacher_embeddings),
            **kwargs,
        )
