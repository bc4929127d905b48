# Sourced before `ray start`, whose environment every replica on the node inherits. That keeps
# secrets out of a runtime_env, which Ray logs and shows.
ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard
secrets=$(dirname "${BASH_SOURCE[0]}")/secrets.env
if [[ -e $secrets ]]; then
  # The file is data. Sourcing it would expand the $ in a key.
  secrets=$(octavo exports "$secrets") || return
  eval "$secrets"
fi
unset secrets
