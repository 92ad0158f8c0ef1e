name: Install TriBench
description: Into a virtualenv over the runner's own packages, so that a GPU runner keeps its PyTorch and Triton.
runs:
  using: composite
  steps:
    - if: runner.environment == 'github-hosted'
      uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.12"
    - shell: bash
      run: |
        venv=$RUNNER_TEMP/tribench
        python3 -m venv "$venv"
        packages='import site; print(*site.getsitepackages(), sep="\n")'
        python3 -c "$packages" > "$("$venv/bin/python" -c "$packages" | head -n 1)/runner.pth"
        # In a file, because a fork's pull request sees none of the repository's variables.
        wanted=(--requirement .github/actions/tribench/requirements.txt)
        if [ -d tribench_hooks ]; then wanted+=(.); fi
        "$venv/bin/python" -m pip install "${wanted[@]}"
        [ -x "$venv/bin/tribench" ] || { echo "Say in ${wanted[1]} where pip finds TriBench."; exit 1; }
        echo "$venv/bin" >> "$GITHUB_PATH"
