title: Joint training against a separate detector and embedder
base: fast
variants:
  joint: {model.whitening: false, model.embedder.oim: null}
  true boxes: {separate: {}}
  true boxes and background: {after: true boxes, separate: {background: true}}
  true boxes, background and unlabelled: {after: true boxes and background, separate: {background: true, unlabelled: true}}
  detected boxes: {after: true boxes, separate: {boxes: detected}}
  detected boxes and background: {after: detected boxes, separate: {boxes: detected, background: true}}
  detected boxes, background and unlabelled: {after: detected boxes and background, separate: {boxes: detected, background: true, unlabelled: true}}
