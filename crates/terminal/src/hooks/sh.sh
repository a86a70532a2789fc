# A POSIX sh has no hook but the expansion of PS1, so each command is followed by __sbx_repair.

if [ -z "${BASH_VERSION-}" ]; then
    # No variable holds a finished mark, so printing them forges none.
    __sbx_direct=$(printf '\033]7770;@KEY@;D;$__sbx_count;${PWD-}\007\033]7770;@KEY@;E;$((__sbx_count += 1));$?;${!-};alias;now\007')
    # For redirected streams. It costs a process, and expands to nothing.
    __sbx_indirect='${__sbx_x#[x$((__sbx_count += 1))]}$(__sbx_prompt "$?" "${!-}" 2>/dev/null)' __sbx_x=x

    __sbx_prompt() {
        if __sbx_is_piped; then __sbx_drain; fi
        __sbx_mark D "${PWD-}"
        __sbx_mark E "$1;$2;alias;now"
    }

    __sbx_repair() {
        if [ -t 2 ] && { [ -t 1 ] || ! __sbx_is_piped; }; then set -- "$__sbx_direct"; else set -- "$__sbx_indirect"; fi
        # Unsetting PS1 ends its export, so that a shell below this one has no marks.
        set -- "$1" "${PS1-}"
        unset PS1 __sbx_text
        case $2 in
            "$1"*) PS1=$2 ;;
            *"$__sbx_direct"*) PS1=$1${2%%"$__sbx_direct"*}${2#*"$__sbx_direct"} ;;
            *"$__sbx_indirect"*) PS1=$1${2%%"$__sbx_indirect"*}${2#*"$__sbx_indirect"} ;;
            *) PS1=$1$2 ;;
        esac
    }

    __sbx_repair
    __sbx_status=$__sbx_first
    { __sbx_return "$0" && return; } 2>/dev/null
    return
fi
