#!/usr/bin/env bash
# ./run.sh COMMAND ...          sets up .venv if needed, then runs procgen-kit COMMAND ...
# ./run.sh --train --rollout    the 2020 competition's entry points, alone or together
# ./run.sh test [--fast]        runs ruff, mypy and the tests
# ./run.sh pin [--upgrade]      brings the requirements files in line with pyproject.toml

# The experiment that you submit. An evaluator reads it by sourcing this file.
export EXPERIMENT="${EXPERIMENT:-experiments/impala.yaml}"

if (return 0 2>/dev/null); then return 0; fi
set -euo pipefail

root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=$root/.venv/bin/python
export PROCGEN_KIT_PROJECT=$root PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1

refuse() {
  echo "run.sh: $*" >&2
  exit 2
}

find_python() {
  local candidate
  for candidate in ${PYTHON:-} python3.11 python3 python "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.11*/bin/python \
    "$HOME"/.local/share/uv/python/cpython-3.11*/bin/python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  refuse "the pins need Python 3.11. Install it (uv python install 3.11), or set PYTHON to its path."
}

install_qt() {
  "$python" -c 'import ctypes; ctypes.CDLL("libQt5Gui.so.5")' 2>/dev/null && return
  local install="apt-get update && apt-get install -y --no-install-recommends libqt5gui5"
  if command -v dnf >/dev/null; then
    install="dnf install -y qt5-qtbase-gui"
  elif command -v pacman >/dev/null; then
    install="pacman -S --noconfirm qt5-base"
  fi
  echo "Procgen draws with Qt 5, which is missing."
  if [[ $(id -u) == 0 ]]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$install" && return
  elif command -v sudo >/dev/null && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; then
    sudo sh -c "$install" && return
  fi
  # doctor reports it with the rest.
  [[ $command == doctor ]] || refuse "install it with: sudo sh -c '$install'"
}

# Installs each requirements file that has changed since it was last installed.
set_up() {
  local base file stale=() flags=()
  exec 9<"$root/run.sh" && flock 9 # one set-up at a time
  if ! "$python" -c 'import importlib.util as u; assert u.find_spec("pip")' 2>/dev/null; then
    base=$(find_python)
    "$base" -m venv --clear "$root/.venv" || refuse "cannot make .venv. On Debian, install python3.11-venv."
  fi
  for file in "$@"; do
    cmp -s "$root/$file" "$root/.venv/$file" || { stale+=("$file") && flags+=(-r "$root/$file"); }
  done
  if ((${#stale[@]})); then
    echo "Installing ${stale[*]} into .venv. The first time takes a few minutes."
    "$python" -m pip install --quiet --disable-pip-version-check "${flags[@]}" ||
      refuse "pip could not install ${stale[*]}. Mend what it reports above, then repeat the command."
    for file in "${stale[@]}"; do cp "$root/$file" "$root/.venv/$file"; done
    # Makes procgen_kit and the procgen-kit command work in an activated .venv too.
    echo "$root" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/procgen-kit.pth"
    printf '#!/bin/sh\nexec %q -m procgen_kit "$@"\n' "$python" >"$root/.venv/bin/procgen-kit"
    chmod +x "$root/.venv/bin/procgen-kit"
  fi
  exec 9<&-
  install_qt
}

command=${1:-}
if [[ -n ${AICROWD_IS_GRADING:-}${PROCGEN_KIT_IN_IMAGE:-} ]]; then
  [[ -x $python ]] || python=$(command -v python || command -v python3)
else
  case $command in
    test)
      [[ -d $root/tests ]] || refuse "this repository has no tests/. Check it with: ./run.sh validate"
      set_up requirements.txt requirements-server.txt requirements-dev.txt
      ;;
    serve) set_up requirements.txt requirements-server.txt ;;
    pin) python=$(find_python) ;;
    *) set_up requirements.txt ;;
  esac >&2
fi

case $command in
  test)
    shift
    [[ ${1:-} == --fast ]] && set -- -m "not slow" "${@:2}"
    cd "$root"
    unset PROCGEN_KIT_PROJECT PYTHONSAFEPATH EXPERIMENT
    "$python" -m ruff check
    "$python" -m ruff format --check
    "$python" -m mypy
    exec "$python" -m pytest "$@"
    ;;
  pin) exec "$python" "$root/procgen_kit/repin.py" "$root" "${@:2}" ;;
  --train | --rollout)
    for flag in "$@"; do
      [[ $flag == --train || $flag == --rollout ]] || refuse "$command takes no $flag. For options, use: ./run.sh ${command#--} --help"
    done
    # An evaluator gives each game an OUTPUTS_DIR of its own, where it looks for the run.
    [[ -z ${AICROWD_IS_GRADING:-} ]] || export OUTPUTS_DIR=${OUTPUTS_DIR:-/outputs}
    if [[ " $* " != *" --rollout "* ]]; then
      exec "$python" -m procgen_kit train "$EXPERIMENT"
    elif [[ " $* " == *" --train "* ]]; then
      "$python" -m procgen_kit train "$EXPERIMENT" <&0 &
      training=$!
      trap 'kill "$training"; wait "$training"; exit' INT TERM
      wait "$training"
      trap - INT TERM
    fi
    exec "$python" -m procgen_kit rollout ${CHECKPOINT:+"$CHECKPOINT"} ${EPISODES:+--episodes "$EPISODES"}
    ;;
  *) exec "$python" -m procgen_kit "$@" ;;
esac
