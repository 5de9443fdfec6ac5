name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      ALFWORLD_DATA: ${{ github.workspace }}/../data/alfworld
      VIRTUALHOME_DATA: ${{ github.workspace }}/../data/virtualhome
      SUPERTUXKART_DATADIR: ${{ github.workspace }}/../data/supertuxkart
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: sudo apt-get update && sudo apt-get install -y libegl-mesa0 libegl1 libgl1 libgl1-mesa-dri strace
      - run: make install
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: for name in alfworld virtualhome supertuxkart; do .venv/bin/wormi fetch "$name"; done
      - run: make lint
      - run: make test-all
