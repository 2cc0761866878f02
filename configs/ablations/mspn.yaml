title: MSPN's DropBlock and vertical branch
base: mspn-cpu
variants:
  MSPN: {}
  no DropBlock: {model.backbone.dropblock: 0}
  no vertical branch: {model.embedder.vertical: false}
