site_name: ortkit
site_description: Run, speed up, serve and benchmark ONNX models from Python.
strict: true
use_directory_urls: false  # so that the built site also opens from a folder
hooks: [docs/site.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  *.sh

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

# These paths start from the top of the repository. docs/site.py arranges that.
nav:
  - Overview: README.md
  - Run a model:
      - Getting started: docs/getting-started.md
      - Options: docs/options.md
      - Tensors: docs/tensors.md
      - Decoders and other models with state: docs/state.md
      - Shapes and custom operators: docs/shapes.md
      - Moving from the bare runtime: docs/migrating.md
  - Make it faster:
      - Optimize: docs/faster.md
      - Accuracy: docs/accuracy.md
      - Tune: docs/tune.md
      - Fusion: docs/fusion.md
  - Serve it:
      - Pools and batching: docs/serving.md
      - Ray: docs/ray.md
  - Measure it:
      - Benchmark: docs/benchmark.md
      - Inputs: docs/inputs.md
      - Compare: docs/compare.md
      - Profile: docs/profile.md
      - Reports: docs/reports.md
  - Hardware:
      - Providers: docs/providers.md
      - CUDA: docs/cuda.md
      - DirectML: docs/directml.md
      - WebGPU: docs/webgpu.md
      - OpenVINO: docs/openvino.md
      - Replay: docs/replay.md
  - Write a plugin:
      - A provider: docs/writing-a-provider.md
      - Hooks: docs/hooks.md
      - A benchmark scenario: docs/scenarios.md
  - Reference:
      - API: docs/api.md
      - Command line: docs/cli.md
      - JSON reports: docs/json.md
      - Performance: docs/performance.md
      - Upgrading: CHANGELOG.md
  - Work on ortkit:
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md
      - Internals: docs/internals.md
      - How batching keeps answers: docs/batching-internals.md
