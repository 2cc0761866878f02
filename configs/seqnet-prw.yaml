# SeqNet (Li and Miao, AAAI 2021) on PRW: `nae-prw` behind a plain Faster R-CNN head. Needs a GPU.
base: nae-prw
model:
  first_head: {nms: 0.4, box_weight: 10}
  head: {nms: 0.5}
