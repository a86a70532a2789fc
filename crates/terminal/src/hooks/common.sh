# Makes an interactive shell take commands from sandboxd, and mark where their output starts and ends.
# This part is for bash, zsh and any POSIX sh. `shell.rs` lists the marks.

__sbx_first=$? __sbx_count=@COUNT@

__sbx_mark() {
    @BUILTIN@ printf '\033]7770;@KEY@;%s;%s;%s\007' "$1" "$__sbx_count" "${2-}" >/dev/tty
}

# Comes before a hook, with errors redirected, so that the hook is not traced and exports nothing. $1 is `$_`.
__sbx_hush() {
    set -- "$?" "$-" "${1-}"
    set +ax
    __sbx_status=$1 __sbx_options=$2 __sbx_word=$3
}

# Comes last in a hook. Its arguments are not used: the last becomes `$_`.
__sbx_unhush() {
    case $__sbx_options in
        *a*x* | *x*a*) set -ax ;;
        *a*) set -a ;;
        *x*) set -x ;;
    esac
}

__sbx_return() {
    __sbx_unhush
    return "$__sbx_status"
}

# Output that goes through a pipe, as after `exec > >(tee log)`, would come after the next mark. So the shell stops
# itself, and sandboxd continues it when the pipe's readers have caught up.
__sbx_drain() {
    # In a prompt, this is a subshell.
    IFS= read -r __sbx_stat </proc/self/stat || return 0
    __sbx_mark W
    kill -STOP "${__sbx_stat%% *}"
}

__sbx_is_piped() {
    [ -p "/proc/$$/fd/1" ] || [ -p "/proc/$$/fd/2" ]
}

# Whether a text is whole commands. A parser that fails can be left confused, so it is a subshell's. A stray word
# could end one of the two constructs, but not both.
__sbx_parses() {
    [ "$({
        [ -z "${ZSH_VERSION-}" ] || setopt no_short_loops
        __sbx_fits '{' "$1" '}' && __sbx_fits 'until :; do' "$1" done && @BUILTIN@ printf whole
    } 2>/dev/null)" = whole ]
}

# Parses $2 between $1 and $3, and runs none of it.
__sbx_fits() {
    eval "return 0; $1 :
$2
$3"
    return 1
}

# Sets __sbx_line to what the shell is to read for the text $2, between $3 and $4. $1 is `type`, `check` or `eval`.
# At the prompt, a text that is not whole would wait for more, and its lines after an error would run.
__sbx_choose() {
    if [ "$1" = type ] || { [ "$1" = check ] && __sbx_parses "$2"; }; then
        __sbx_line=$3$2$4
    else
        __sbx_text=$2
        __sbx_line=$3'eval " $__sbx_text"'$4
        __sbx_mark V
    fi
}

# Without a line editor to put it in, the line becomes an alias, which is also read as if it were typed.
# $1 is what people who watch see.
__sbx_alias() {
    __sbx_shown=$1 __sbx_last=$__sbx_word __sbx_ps2=${PS2-} PS2= __sbx_piped=
    [ -t 2 ] || [ ! -p "/proc/$$/fd/2" ] || __sbx_piped=yes
    alias __sbx="{ { __sbx_begin $__sbx_status \"\$__sbx_last\" && : \"\$_\"; } 2>/dev/null; $__sbx_line
}"
    __sbx_line=
    __sbx_unhush
}

__sbx_begin() {
    unalias __sbx
    PS2=$__sbx_ps2
    [ -z "$__sbx_piped" ] || __sbx_drain
    @BUILTIN@ printf '%s\n\033]7770;@KEY@;S;%s;\007' "$__sbx_shown" "$__sbx_count" >/dev/tty
    return "$1"
}

# Says which program has the hooks, by the start of its stack, so that sandboxd can tell when `exec` has replaced it.
__sbx_identify() {
    IFS= read -r __sbx_stat <"/proc/$$/stat" || return 0
    eval "set -- ${__sbx_stat##*) }"
    __sbx_mark H "${26}"
}

__sbx_identify
@PREAMBLE@
{ __sbx_hush; } 2>/dev/null
unset HISTFILE
# The shell that was here before may have exported its marks.
case ${PS1-} in *@KEY@*) PS1='$ ' ;; esac
