#!/usr/bin/env bash
# Prints the folder of the virtual environment for requirements/NAME.txt, making it if needed.
# Environments live outside the checkout, keyed by their requirements, so clones share them.
set -euo pipefail

name=${1:?usage: scripts/env.sh NAME}
python=${PYTHON:-python3}
cd "$(dirname "$0")/../requirements"

# NAME.nodeps.txt lists packages whose own dependencies would replace our torch.
# NAME.conda.txt lists programs from conda-forge, which go into the environment's conda folder.
files=("$name.txt")
for extra in "$name.nodeps.txt" "$name.conda.txt"; do
    [ ! -f "$extra" ] || files+=("$extra")
done
key=$({ "$python" -VV; cat "${files[@]}"; } | cksum | cut -d' ' -f1)
env=${COREHOOKS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/corehooks}/$name-$key

# Two makers at once, as from `make -j` or a second clone, would clear each other's work.
if [ ! -f "$env/.complete" ] && command -v flock >/dev/null; then
    mkdir -p "$(dirname "$env")"
    exec 9>"$env.lock"
    flock 9
fi
if [ ! -f "$env/.complete" ]; then
    echo "Making the '$name' environment in $env" >&2
    "$python" -m venv --clear "$env"
    "$env/bin/python" -m pip install --quiet -r "$name.txt" >&2
    [ ! -f "$name.nodeps.txt" ] ||
        "$env/bin/python" -m pip install --quiet --no-deps -r "$name.nodeps.txt" >&2
    [ ! -f "$name.conda.txt" ] ||
        micromamba create --quiet --yes --prefix "$env/conda" -c conda-forge -f "$name.conda.txt" >&2
    touch "$env/.complete"
fi
echo "$env"
