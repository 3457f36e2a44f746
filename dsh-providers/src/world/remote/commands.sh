# shellcheck shell=sh
# Starting a command on another machine.

# reserve MODE PROJECT NAME...: keeps an empty folder at each name that has nothing. All who count on them share a
# lock on the project, and the last removes them.
reserve() {
  _mode=$1 _project=$2
  shift 2
  _reserved=$*
  exec 7<"$_project" || exit
  flock -s 7
  for _name; do mkdir -m "$_mode" "$_project/$_name" 2>/dev/null; done
}

release() {
  [ -n "${_project-}" ] && flock -u 7 && flock -xn 7 2>/dev/null || return
  for _name in $_reserved; do [ -k "$_project/$_name" ] && rmdir "$_project/$_name" 2>/dev/null; done
}

# prepare FOLDER PROGRAM...
prepare() {
  cd -- "$1" 2>/dev/null || fail 70 "$1: there is no such folder"
  shift
  for _program; do
    command -v -- "$_program" >/dev/null || fail 70 "$_program: there is no such program on that machine"
  done
}

# keep_only NAMES
keep_only() {
  for _name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'); do
    case " $1 " in *" $_name "*) ;; *) command unset "$_name" 2>/dev/null ;; esac
  done
}

# run MARK KIBIBYTES SIGNAL: calls `launch`, and ends what that leaves.
run() {
  trap : HUP INT PIPE TERM
  begin
  # shellcheck disable=SC3045 # Every shell of Linux has it.
  (ulimit -S -m "$2" 2>/dev/null; exec 7<&-; launch)
  _code=$?
  exec >/dev/null 2>&1
  end_marked "$1" "$3"
  release
  exit "$_code"
}
