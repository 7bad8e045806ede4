# Sourced by ci/test and ci/demo: makes .venv, builds the wheel into dist/ and installs it, and sets $PYTHON.
# If PYTHON is already set, that environment is used as it is and nothing is downloaded.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ -z ${PYTHON:-} ]]; then
  export PYTHON=$PWD/.venv/bin/python
  [[ -x $PYTHON ]] || python3 -m venv .venv
  echo "Installing the development environment in .venv" >&2
  "$PYTHON" -m pip install -q -r ci/requirements.txt >&2
fi
PATH=$("$PYTHON" -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH

# One architecture compiles five times faster than a release's list.
if [[ -z ${CUDAARCHS:-} ]]; then
  if nvidia-smi -L >/dev/null 2>&1; then export CUDAARCHS=native; else export CUDAARCHS=90; fi
fi

echo "Building the wheel, which takes a few minutes the first time" >&2
rm -f dist/kvcanary-*-linux_*.whl
"$PYTHON" -m pip wheel -q --no-build-isolation --no-deps -w dist . >&2
"$PYTHON" -m pip install -q --no-deps --force-reinstall dist/kvcanary-*-linux_*.whl >&2
"$PYTHON" -m kvcanary info >&2
