# shellcheck shell=sh
# The files of another machine. A link may appear at any moment, so each function enters the folder, checks where it
# is, and then uses only names in it, or files that are open.

is_entered() { cd -P -- "$1" 2>/dev/null && [ "$PWD" = "$1" ]; }

# refuse FOLDER: says why it can't be entered.
refuse() {
  _at=$1
  until [ -e "$_at" ] || [ -L "$_at" ]; do _at=${_at%/*} _at=${_at:-/}; done
  if [ -L "$_at" ] || { cd -P -- "$_at" 2>/dev/null && [ "$PWD" != "$_at" ]; }; then
    fail 72 "a link lies on the way to it"
  fi
  [ -d "$_at" ] || fail 74 "a file lies on the way to it"
  [ -x "$_at" ] || fail 71 "permission denied"
  fail 70 "there is no such file or folder"
}

enter() { is_entered "$1" || refuse "$1"; }

make_folder() {
  is_entered "$1" && return
  _at=${1%/*}
  make_folder "${_at:-/}"
  [ -e "./${1##*/}" ] || mkdir "./${1##*/}" || [ -e "./${1##*/}" ] || exit 71
  enter "$1"
}

resolve() {
  for _rest; do
    _done='' _links=0
    while [ -n "$_rest" ]; do
      _part=${_rest%%/*}
      case $_rest in */*) _rest=${_rest#*/} ;; *) _rest= ;; esac
      if [ "$_part" = .. ]; then
        _done=${_done%/*}
      elif [ "${_part:-.}" = . ]; then
        :
      elif [ "$_links" -lt 40 ] && [ -L "$_done/$_part" ] && _target=$(readlink "$_done/$_part" && echo .); then
        _links=$((_links + 1)) _rest=${_target%?.}/$_rest
        case $_target in /*) _done= ;; esac
      else
        _done=$_done/$_part
      fi
    done
    printf '%s\0' "${_done:-/}"
  done
}

# describe FORMAT NAME: prints nothing if there is no such name.
describe() { if [ -e "./$2" ] || [ -L "./$2" ]; then TZ=UTC0 stat -c "$1" "./$2"; fi; }

# list_all FORMAT: of the folders on its input.
list_all() {
  # shellcheck disable=SC2016 # The inner shell expands these.
  TZ=UTC0 xargs -0 sh -c 'find "$@" -mindepth 1 -maxdepth 1 -exec stat -c "$0" {} +
    for _folder; do [ -r "$_folder" ] || echo //; done' "$1" 2>/dev/null || :
}

# open_file PATH: as descriptor 3.
open_file() {
  [ -f "$1" ] && { command exec 3<"$1"; } 2>/dev/null && [ "$(readlink /proc/self/fd/3 && echo .)" = "$1
." ]
}

# read_range FOLDER PATH START LENGTH
read_range() {
  open_file "$2" && { tail -c "+$3" <&3 2>/dev/null | head -c "$4"; } && return
  enter "$1"
  [ -e "$2" ] || [ -L "$2" ] || fail 70 "there is no such file"
  [ -r "$2" ] || [ -L "$2" ] || fail 71 "permission denied"
  fail 72 "it is not a regular file"
}

# read_all SEPARATOR LENGTH PATH...: after each comes the separator, and then 0 if it could be read.
read_all() {
  _separator=$1 _length=$2
  shift 2
  for _file; do
    open_file "$_file" && head -c "$_length" <&3
    printf '%s%s' "$_separator" "$(($? != 0))" || exit
  done
}

# holding TEXTS: the files on its input that have one of these lines in them.
holding() { LC_ALL=C xargs -0 grep -lsF -e "$1" -- || :; }

# is_expected FORMAT NAME VERSION
is_expected() { [ "$3" = any ] || [ "$(describe "$1" "$2")" = "$3" ] || exit 73; }

# write_file FORMAT NAME VERSION DRAFT LENGTH: from its input.
write_file() {
  _old=$(describe '%a %u:%g' "$2")
  if [ -n "$_old" ]; then
    { [ -f "./$2" ] && [ ! -L "./$2" ]; } || fail 72 "it is not a regular file"
    [ -w "./$2" ] || fail 71 "permission denied"
    umask 077
  fi
  is_expected "$@"
  _draft=./$4
  trap 'rm -f "$_draft"' EXIT
  trap 'exit 1' HUP PIPE TERM
  set -C
  command exec 3>"$_draft" || exit 71
  cat >&3 || exit
  [ "$(stat -L -c %s /proc/self/fd/3)" = "$5" ] || fail 1 "the content did not arrive whole"
  if [ -n "$_old" ]; then
    chown "${_old#* }" /proc/self/fd/3 2>/dev/null || chgrp "${_old#*:}" /proc/self/fd/3 2>/dev/null
    chmod "${_old% *}" /proc/self/fd/3 || exit
  fi
  sync /proc/self/fd/3 2>/dev/null
  is_expected "$@"
  mv -fT "$_draft" "./$2" && TZ=UTC0 stat -L -c "$1" /proc/self/fd/3
}

# survey PATH...: prints for each whether it is a folder, a file, missing, or missing where it could be made.
survey() {
  for _path; do
    if [ -d "$_path" ]; then printf d; elif [ -e "$_path" ]; then printf f
    elif [ -w "${_path%/*}" ] && [ ! -L "$_path" ]; then printf +; else printf -; fi
  done
}

find_quietly() { find "$@" 2>/dev/null || :; }
