# SeqNet (Li and Miao, AAAI 2021) on CUHK-SYSU: `nae` behind a plain Faster R-CNN head. Needs a GPU.
base: nae
model:
  first_head: {nms: 0.4, box_weight: 10}
  head: {nms: 0.5}
