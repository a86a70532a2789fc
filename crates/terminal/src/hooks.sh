# Makes an interactive bash or POSIX shell mark its prompts and commands for sandboxd.
# A mark is ESC ] 7770 ; KEY ; KIND ; ... BEL. No variable or function holds a finished one, so printing
# them forges none, and prompts are numbered, so replaying old output forges none either.

__sbx_count=0

# Comes before a command: $1 is its id and $2 is what people who watch see. Keeps $?.
__sbx_begin() {
    set -- "$?" "$1" "$2"
    command printf '%s\n\033]7770;@KEY@;B;%s\007' "$3" "$2" >/dev/tty
    return "$1"
}

# Comes after it, and names the last job that was started in the background.
__sbx_end() {
    set -- "$?" "$1"
    command printf '\033]7770;@KEY@;E;%s;%s\007' "$2" "${!-}" >/dev/tty
    __sbx_repair
    return "$1"
}

# Puts the mark back at the start of a prompt that a command has changed.
__sbx_mark_prompt() {
    case ${PS1-} in
        "$__sbx_mark"*) ;;
        *"$__sbx_mark"*) PS1=$__sbx_mark${PS1%%"$__sbx_mark"*}${PS1#*"$__sbx_mark"} ;;
        *) PS1=$__sbx_mark${PS1-} ;;
    esac
}

if [ -n "${BASH_VERSION-}" ]; then
    __sbx_mark='\[\e]7770;@KEY@;P;${__sbx_count};$?\a\]'
    __sbx_prompt() {
        __sbx_count=$((__sbx_count + 1))
        command printf '\033]7770;@KEY@;D;%s\007' "${PWD-}" >/dev/tty
        __sbx_mark_prompt
    }
    __sbx_repair() {
        case ${PROMPT_COMMAND-} in
            *__sbx_prompt*) ;;
            *) PROMPT_COMMAND="${PROMPT_COMMAND-}
{ __sbx_prompt; } 2>/dev/null" ;;
        esac
    }
    PS0='\e]7770;@KEY@;S;${__sbx_count}\a'${PS0-}
    HISTCONTROL=ignorespace${HISTCONTROL:+:$HISTCONTROL}
    unset HISTFILE
    export -n PS0 PS1 PROMPT_COMMAND
else
    __sbx_mark=$(printf '\033]7770;@KEY@;D;${PWD-}\007\033]7770;@KEY@;P;$((__sbx_count += 1));$?\007')
    __sbx_repair() {
        __sbx_mark_prompt
    }
    # A nested shell must not inherit the marks.
    __sbx_plain=${PS1-}
    unset PS1
    PS1=$__sbx_plain
    unset __sbx_plain
fi
__sbx_repair
