name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests run release 0.1.0 from history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test
