name: History
on:
  push:
    branches: ["main"]
permissions:
  contents: read
# Only the last job has a concurrency group: GitHub cancels all but the newest that waits in one, and results would be lost.
jobs:
  measure:
    if: vars.TRIBENCH_GPU_RUNNER
    runs-on: ${{ vars.TRIBENCH_GPU_RUNNER }}
    timeout-minutes: 120
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/tribench
      - id: measure
        name: Measure this commit
        run: python -m asv run --show-stderr 'HEAD^!'
      # A point that fails is a result too.
      - id: upload
        if: ${{ !cancelled() && steps.measure.outcome != 'skipped' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: results
          path: results
          overwrite: true

  # A job of its own, so that the GPU runner never holds a token that can write.
  keep:
    needs: measure
    if: ${{ !cancelled() && needs.measure.outputs.artifact }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tribench
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: results
          path: results
      - name: Keep the results
        run: gh auth setup-git && tribench results push
        env:
          GH_TOKEN: ${{ github.token }}

  publish:
    needs: keep
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    concurrency: tribench-pages
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      # The branch as it is by now, so that an older run that ends last still publishes everything.
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.ref_name }}
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/tribench
      - name: Fetch all results
        run: gh auth setup-git && tribench results pull
        env:
          GH_TOKEN: ${{ github.token }}
      - name: Build the site
        run: if [ -f results/benchmarks.json ]; then python -m asv publish; else echo "There are no results yet."; fi
      - if: hashFiles('html/index.html')
        uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          path: html
          name: github-pages-${{ github.run_attempt }} # a second one of the same name would fail a re-run
      - id: deploy
        if: hashFiles('html/index.html')
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
        with:
          artifact_name: github-pages-${{ github.run_attempt }}
