#!/bin/sh
# Unpacks the wheel that an agent's recipe pins into /fetched. No code from the wheel is run.
# With a directory, installs the recipe's packages into a virtual environment there instead.
set -eu
if [ -s /recipe/host-ca.pem ]; then export PIP_CERT=/recipe/host-ca.pem; fi
if [ -s /recipe/host-index ]; then
  PIP_INDEX_URL=$(cat /recipe/host-index)
  export PIP_INDEX_URL
fi
if [ $# = 1 ]; then
  python3 -m venv "$1"
  exec "$1/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir -r /recipe/requirements.txt
fi
python3 -m pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile \
  --no-deps --only-binary :all: --require-hashes --target /fetched -r /recipe/requirements.txt
