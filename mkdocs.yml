site_name: trl-ext
site_description: Fast actor-critic PPO for language models, on top of Hugging Face TRL
theme:
  name: material
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_options: {warnings: false}
nav:
  - Quick start: index.md
  - The command line: cli.md
  - Coming from TRL's PPO: from_trl.md
  - Trainers:
      - PPO: ppo.md
      - GRPO: grpo.md
      - SFT and distillation: sft.md
      - DPO: dpo.md
  - Rewards: rewards.md
  - Critics: critics.md
  - Adapted and patched models: models.md
  - Demonstrations: demonstrations.md
  - Tools, environments and images: turns.md
  - Your own loop and algorithm: open_loop.md
  - Reading the metrics: metrics.md
  - Saving and resuming: checkpoints.md
  - Scaling: scaling.md
  - Tinker: tinker.md
  - How it works: architecture.md
  - Benchmarks:
      - Speed and memory: benchmarks.md
      - Learning: learning.md
  - API reference: api.md
