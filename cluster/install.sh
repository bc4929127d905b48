#!/usr/bin/env bash
# Installs this checkout into /opt/octavo, as root, on Debian 12 or Ubuntu 24.04:
#   install.sh cpu|cuda [VERSIONS]
# VERSIONS is another node's /opt/octavo/versions.txt, to install the same releases as it did.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=/opt/octavo
torch=torch==2.13.0
case ${1:-} in
  cpu | cuda) ;;
  *) sed -n '2,4s/^# //p' "$0" >&2; exit 2 ;;
esac
pip=("$venv/bin/pip" install --quiet --no-cache-dir ${2:+--constraint "$2"})

# The compiler and the headers stay, since Triton builds its launchers at run time.
install_packages() {
  apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
      ca-certificates g++ make python3-dev python3-venv
}
# A machine that has just booted holds apt's locks for its own updates.
until install_packages; do
  ((SECONDS < 600)) || exit 1
  sleep 10
done

python3 -m venv "$venv"
if [[ $1 == cuda ]]; then
  "${pip[@]}" $torch
else
  "${pip[@]}" $torch+cpu 2>/dev/null ||
    "${pip[@]}" $torch+cpu --extra-index-url https://download.pytorch.org/whl/cpu
fi
"${pip[@]}" "$root[aws]"
# The build only warns when it leaves the kernels out, and nobody reads a worker's log.
"$venv/bin/python" -I -c 'import octavo_kernels._native'
"$venv/bin/pip" freeze --exclude octavo | sed 's/+cpu$//' >"$venv/versions.txt"

# Ray and KubeRay may run commands in login shells, which reset PATH.
ln -sf "$venv"/bin/{octavo,ray,serve} /usr/local/bin/
