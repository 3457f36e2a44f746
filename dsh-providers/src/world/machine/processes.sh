# shellcheck shell=sh
# Keeping track of a world's processes, on this machine or another.
#
# Each process is marked by its limit on resident memory, which Linux doesn't enforce. Unlike a process group or a
# variable, that stays with a daemon which calls setsid and rewrites its environment. MARK is a pattern for it.

# What comes before this line is not ours: a login script may print.
begin() { printf '\n<dsh>\n'; }

# fail CODE WHY
fail() {
  printf '%s\n' "$2" >&2
  exit "$1"
}

# marked MARK [foreground]
marked() {
  # shellcheck disable=SC2013 # These paths have no spaces.
  for _file in $(grep -ls "^Max resident set  *$1 " /proc/[0-9]*/limits); do
    { read -r _stat <"${_file%limits}stat"; } 2>/dev/null || continue
    # shellcheck disable=SC2086 # The fields are state, parent, group, session, terminal and its foreground group.
    is_wanted "${2-}" ${_stat##*) } && echo "${_stat%% *}"
  done
}

is_wanted() { [ "${2-}" != Z ] && { [ -z "$1" ] || [ "${4-}" = "${7-}" ]; }; }

# signal_marked SIGNAL MARK [foreground]: fails if there is none.
signal_marked() {
  _pids=$(marked "$2" "${3-}")
  [ -n "$_pids" ] || return
  # shellcheck disable=SC2086 # One argument for each.
  kill -s "$1" $_pids 2>/dev/null || :
}

# end_marked MARK [SIGNAL]: asks them to end, and kills those that haven't after three seconds.
end_marked() {
  signal_marked TERM "$1" || return 0
  signal_marked "${2:-CONT}" "$1"
  read_clock
  _kill_at=$((_now + 300)) _signal=0
  while [ "$_now" -lt $((_kill_at + 200)) ] && signal_marked "$_signal" "$1"; do
    sleep 0.05
    read_clock
    [ "$_now" -lt "$_kill_at" ] || _signal=KILL
  done
  [ "$_now" -lt $((_kill_at + 200)) ] || signal_marked KILL "$1" || :
}

# Sets _now, in hundredths of a second.
read_clock() {
  read -r _now _ </proc/uptime
  _now=$((${_now%.*} * 100 + 1${_now#*.} - 100))
}

remove_all() { rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwx -- "$1" && rm -rf -- "$1"; }; }

# serve TOKEN: runs the scripts on its input, each a line and then that many bytes for it to read.
serve() {
  begin
  while read -r _token _length _script && [ "$_token" = "$1" ]; do
    _said=$(
      exec 2>&1 >&4 4>&-
      _script=$(printf %b "$_script")
      if [ "$_length" = 0 ]; then eval "$_script" </dev/null; exit; fi
      head -c "$_length" | { (eval "$_script"); _code=$?; cat >/dev/null; exit "$_code"; }
    )
    printf '%s%s %.2000s%s' "$1" "$?" "$_said" "$1"
  done 4>&1
}

# keep WORKSPACE MARK: describes the machine, and cleans up once its input ends, even if the harness was killed.
keep() {
  trap '' HUP INT TERM PIPE
  cd -P -- "$1" 2>/dev/null || fail 70 "the workspace $1 is not a folder that can be entered"
  _workspace=$PWD
  _all=${TMPDIR:-/tmp}/dsh-$(id -u)
  mkdir -m 700 -- "$_all" 2>/dev/null
  # shellcheck disable=SC3067 # Every shell of Linux and macOS has it.
  if [ -L "$_all" ] || [ ! -O "$_all" ]; then fail 71 "$_all is not a folder of this user's; set TMPDIR to another place"; fi
  _temp=$(mktemp -d "$_all/XXXXXXXX") && cd -P -- "$_temp" && _temp=$PWD || exit
  _home=
  cd -P -- "${HOME:-/nowhere}" 2>/dev/null && _home=$PWD
  cd / || :
  begin
  printf '%s\0' "$_workspace" "$_home" "$_temp" "$(command -v bash)" "$(uname -m)" "$(uname -s)"
  while read -r _; do :; done
  end_marked "$2"
  remove_all "$_temp"
}
