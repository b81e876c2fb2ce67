site_name: medseg-networks
site_description: MONAI bundles that segment CT, MR, ultrasound and whole slides
use_directory_urls: false  # The built site then opens from disk.

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/install.md
      - how-to/segment.md
      - how-to/cluster.md
      - how-to/python.md
      - how-to/quality-control.md
      - how-to/slides.md
      - how-to/own-data.md
      - how-to/train.md
      - how-to/three-dimensions.md
      - how-to/evaluate.md
      - how-to/export.md
      - how-to/hosts.md
  - Reference:
      - reference/commands.md
      - reference/options.md
      - reference/api.md
      - reference/inputs.md
      - reference/outputs.md
      - reference/datasets.md
      - reference/labels.md
      - reference/bundles.md
  - Explanation:
      - explanation/architecture.md
      - explanation/networks.md
      - explanation/accuracy.md
      - performance.md
      - papers.md
  - troubleshooting.md
