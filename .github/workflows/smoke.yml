# Smoke-fuzzes kernels on each push and pull request, and for longer each night.
# To use it in your project, copy it and change the lines that say "yours".
name: smoke

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  smoke:
    runs-on: ubuntu-24.04 # yours, if the kernels need a device
    timeout-minutes: 60
    env:
      # A pull request always gets the same cases, so it fails only for what it changed. Each night has new ones.
      PYTEST_ADDOPTS: ${{ github.event_name == 'schedule' && format('--tilefuzz-seed {0} --tilefuzz-time 10m', github.run_number) || '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install . pytest pytest-xdist # yours: your project, and tilefuzz
      - run: pytest examples/smoke -n auto --tilefuzz-require-device --junitxml smoke.xml # yours: the folder
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: findings
          path: |
            smoke.xml
            tilefuzz-corpus
