name: Toolchain
description: Python 3.11, micromamba, and the disk space that torch's CUDA builds need
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - if: runner.environment == 'github-hosted'
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      shell: bash
