#!/usr/bin/env bash
# ./run.sh COMMAND ...          sets up .venv if needed, then runs procgen-kit COMMAND ...
# ./run.sh --train --rollout    the 2020 competition's entry points, alone or together
# ./run.sh test [--fast]        runs ruff, mypy and the tests
# ./run.sh pin [--upgrade]      brings the requirements files in line with pyproject.toml

# The experiment that you submit. An evaluator reads it by sourcing this file.
export EXPERIMENT="${EXPERIMENT:-experiments/cpu.yaml}"

if (return 0 2>/dev/null); then return 0; fi
set -euo pipefail

root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=$root/.venv/bin/python
export PROCGEN_KIT_PROJECT=$root PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1

refuse() {
  echo "run.sh: $*" >&2
  exit 2
}

version_of() {
  "$1" -c 'import sys; v = sys.version_info[:2]; print("%d.%d" % v); sys.exit(not (3, 11) <= v <= (3, 14))' 2>/dev/null
}

# $PYTHON, or else the oldest suitable one: pins that are made with it fit the later ones too.
find_python() {
  local candidate found
  if [[ -n ${PYTHON:-} ]]; then
    found=$(version_of "$PYTHON") ||
      refuse "PYTHON=$PYTHON is ${found:+Python }${found:-no Python that runs}, and the pins need 3.11 to 3.14. Name another, or unset it."
    echo "$PYTHON"
    return
  fi
  for candidate in python3.1{1..4} python3 python "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-4]*/bin/python \
    "$HOME"/.local/share/uv/python/cpython-3.1[1-4]*/bin/python3; do
    if version_of "$candidate" >/dev/null; then
      echo "$candidate"
      return
    fi
  done
  refuse "the pins need Python 3.11 to 3.14. Install one (uv python install 3.11), or set PYTHON to its path."
}

# The system's Qt, or else its wheel, which needs no root. The package manager is the last resort.
install_qt() {
  local problem
  problem=$("$python" "$root/procgen_kit/system/qt.py" 2>&1) && return
  if [[ $(uname -m) == x86_64 ]] && "$python" -m pip install --quiet --disable-pip-version-check -r "$root/requirements/qt.txt"; then
    problem=$("$python" "$root/procgen_kit/system/qt.py" 2>&1) && return
  fi
  local install="apt-get update && apt-get install -y --no-install-recommends libqt5gui5"
  if command -v dnf >/dev/null; then
    install="dnf install -y qt5-qtbase-gui"
  elif command -v pacman >/dev/null; then
    install="pacman -S --noconfirm qt5-base"
  fi
  echo "$problem"
  if [[ $(id -u) == 0 ]]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$install" && return
  elif command -v sudo >/dev/null && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; then
    sudo sh -c "$install" && return
  fi
  # doctor reports it with the rest.
  [[ $command == doctor ]] || refuse "mend that, or have Qt installed with: sudo sh -c '$install'"
}

# Installs each requirements file that has changed since it was last installed.
set_up() {
  local base file stale=() flags=()
  # One set-up at a time. NFS locks only a file that is open for writing, and a read-only checkout needs none.
  if [[ -w $root ]]; then exec 9>>"$root/.set-up.lock" && flock 9; fi
  if ! "$python" -c 'import importlib.util as u; assert u.find_spec("pip")' 2>/dev/null; then
    base=$(find_python)
    "$base" -m venv --clear "$root/.venv" || refuse "cannot make .venv. On Debian, install python3-venv."
  elif [[ -n ${PYTHON:-} ]]; then
    base=$(find_python)
    [[ $(version_of "$base") == "$(version_of "$python")" ]] ||
      refuse "PYTHON is $(version_of "$base"), and .venv was made with $(version_of "$python"). Delete .venv, or unset PYTHON."
  fi
  for file in "$@"; do
    cmp -s "$root/$file" "$root/.venv/$file" || { stale+=("$file") && flags+=(-r "$root/$file"); }
  done
  if ((${#stale[@]})); then
    echo "Installing ${stale[*]} into .venv. The first time takes a few minutes."
    "$python" -m pip install --quiet --disable-pip-version-check "${flags[@]}" ||
      refuse "pip could not install ${stale[*]}. Mend what it reports above, then repeat the command."
    mkdir -p "$root/.venv/requirements"
    for file in "${stale[@]}"; do cp "$root/$file" "$root/.venv/$file"; done
    # Makes procgen_kit and the procgen-kit command work in an activated .venv too.
    echo "$root" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/procgen-kit.pth"
    printf '#!/bin/sh\nexec %q -m procgen_kit "$@"\n' "$python" >"$root/.venv/bin/procgen-kit"
    chmod +x "$root/.venv/bin/procgen-kit"
  fi
  exec 9<&-
  install_qt
}

# Installs the loggers that these arguments name, or that the experiment does.
set_up_loggers() {
  local argument logger files=()
  for argument in "$@"; do
    [[ $argument == *.y*ml ]] || continue
    if [[ -f $argument ]]; then files+=("$argument"); else files+=("$root/$argument"); fi
  done
  ((${#files[@]})) || files=("$EXPERIMENT" "$root/$EXPERIMENT")
  local text
  text="$* $(sed 's/#.*//' "${files[@]}" 2>/dev/null || true)"
  for logger in wandb mlflow; do
    if [[ $text == *loggers*"$logger"* ]]; then set_up "requirements/$logger.txt"; fi
  done
}

command=${1:-}
if [[ -n ${AICROWD_IS_GRADING:-}${PROCGEN_KIT_IN_IMAGE:-} ]]; then
  [[ -x $python ]] || python=$(command -v python || command -v python3)
else
  case $command in
    test)
      [[ -d $root/tests ]] || refuse "this repository has no tests/. Check it with: ./run.sh validate"
      set_up requirements.txt requirements/{server,wandb,mlflow,search,onnx,dev}.txt
      [[ $(uname -m) != x86_64 ]] || set_up requirements/qt.txt
      ;;
    serve) set_up requirements.txt requirements/server.txt ;;
    train | quickstart | sweep | --train | --rollout)
      set_up requirements.txt
      set_up_loggers "$@"
      [[ " $* " != *[\ =]bayes\ * ]] || set_up requirements/search.txt
      ;;
    export | rollout)
      set_up requirements.txt
      [[ " $* " != *.[oO][nN][nN][xX]\ * ]] || set_up requirements/onnx.txt
      ;;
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
    "$root/.venv/bin/lint-imports" --no-logo
    exec "$python" -m pytest --numprocesses 2 --dist loadgroup "$@"
    ;;
  pin) exec "$python" "$root/procgen_kit/system/repin.py" "$root" "${@:2}" ;;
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
