name: Gate
on:
  pull_request:
  workflow_dispatch:
    inputs:
      commit:
        description: The full hash of a fork's commit that you have read. It will run on the GPU runner.
        required: true
permissions:
  contents: read
concurrency:
  group: tribench-gate-${{ inputs.commit || github.ref }}
  cancel-in-progress: true
jobs:
  gate:
    # A fork's code gets a CPU, and the GPU only when someone with write access names its commit.
    runs-on: >-
      ${{ (github.event_name == 'workflow_dispatch' || github.event.pull_request.head.repo.full_name == github.repository)
      && vars.TRIBENCH_GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 120
    steps:
      - name: Refuse a name, which could have moved since its code was read
        shell: bash
        run: '[[ $COMMIT =~ ^([0-9a-f]{40})?$ ]] || { echo "Give the full hash of a commit."; exit 3; }'
        env:
          COMMIT: ${{ inputs.commit }}
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/tribench
      - name: Judge the change
        shell: bash
        run: tribench gate "origin/$BASE" HEAD | tee -a "$GITHUB_STEP_SUMMARY"
        env:
          BASE: ${{ github.base_ref || github.ref_name }}
