#!/bin/sh
# Downloads what a recipe pins.
#
#   fetch.sh                               unpacks its wheels into /fetched, and runs no code from them
#   fetch.sh DIR                           installs its packages into a virtual environment on the image's Python
#   fetch.sh --python DIR PROGRAM...       installs them with a Python of their own
#   fetch.sh --node DIR PACKAGE [PROGRAM]  installs an npm package with a Node.js of its own
#
# The last two put the first PROGRAM in DIR/exported. With only that on PATH, the commands that an agent runs
# still get the image's Python and Node.js. DIR works wherever it is mounted.
set -eu
if [ -s /recipe/host-ca.pem ]; then
  export PIP_CERT=/recipe/host-ca.pem SSL_CERT_FILE=/recipe/host-ca.pem NODE_EXTRA_CA_CERTS=/recipe/host-ca.pem
fi
if [ -s /recipe/host-index ]; then
  PIP_INDEX_URL=$(cat /recipe/host-index)
  export PIP_INDEX_URL
fi
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

unpack() {
  python3 -m pip install --no-compile --no-deps --only-binary :all: --require-hashes --target /fetched -r "$1"
}

from_conda_forge() {
  unpack /recipe/conda.txt
  PYTHONPATH=/fetched python3 /recipe/conda.py "$dir" "$@"
  # Nothing is compiled against it, and nobody reads its manuals.
  rm -rf "${dir:?}/include" "$dir/man" "$dir/share/man" "$dir/share/doc" "$dir/share/info"
}

# Replaces a program with a script that finds its interpreter beside itself: wrap PROGRAM 'INTERPRETER OPTION...'
wrap() {
  mv "$dir/bin/$1" "$dir/bin/$1.main"
  cat >"$dir/bin/$1" <<SCRIPT
#!/bin/sh
self=\$(readlink -f "\$0")
exec "\${self%/*}"/$2 "\$self.main" "\$@"
SCRIPT
  chmod 755 "$dir/bin/$1"
}

export_program() {
  mkdir "$dir/exported"
  ln -s "../bin/$1" "$dir/exported/"
}

case ${1-} in
  '') unpack /recipe/requirements.txt ;;
  --python)
    dir=$2
    shift 2
    from_conda_forge python==3.12.15 pip
    "$dir/bin/python3" -m pip install --no-deps --no-warn-script-location -r /recipe/requirements.txt
    # A turn can't write bytecode there, and would compile the standard library at each start.
    "$dir/bin/python3" -m compileall -q -x 'site-packages|/test/|lib2to3' "$dir/lib/python3.12"
    # -I keeps a project's PYTHONPATH, and the packages in HOME, out of the agent.
    for program; do wrap "$program" 'python3 -I'; done
    export_program "$1"
    ;;
  --node)
    dir=$2
    from_conda_forge nodejs==24.16.0
    PATH=$dir/bin:$PATH npm install --global --prefix "$dir" --ignore-scripts --no-audit --no-fund "$3"
    if [ $# = 4 ]; then
      wrap "$4" node
      export_program "$4"
    fi
    ;;
  *)
    python3 -m venv "$1"
    "$1/bin/pip" install -r /recipe/requirements.txt
    ;;
esac
