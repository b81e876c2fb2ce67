%YAML 1.2
---
application:
  title: medseg-networks segmentation
  version: 1.0
  inputFormats: ["file"]
  outputFormats: ["file"]

resources:
  cpu: 2
  gpu: 0
  memory: 4Gi
