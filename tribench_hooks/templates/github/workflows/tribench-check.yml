name: Check kernels on a CPU
on:
  pull_request:
  push:
    branches: ["main"]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tribench
      - run: tribench test --kernels-dir "$KERNELS" --pass-type both
        env:
          KERNELS: "kernels"
