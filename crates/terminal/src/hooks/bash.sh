# In bash, a key puts the command in readline's buffer. No command of ours runs at the top level between two of the
# user's, so `$?`, `$_` and PIPESTATUS are theirs.

__sbx_version=$((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1]))
__sbx_drawn='\[\e]7770;@KEY@;P;0;\a\]' __sbx_start=$__sbx_drawn
__sbx_first_hook=$'{ __sbx_hush; } 2>/dev/null; __sbx_end; { __sbx_return && :; } 2>/dev/null\n'
__sbx_last_hook='{ __sbx_hush; } 2>/dev/null; __sbx_prompt'

__sbx_load() {
    local __sbx_line=
    if [[ -e @DIRECTORY@/@KEY@.$__sbx_count ]]; then
        . "@DIRECTORY@/@KEY@.$__sbx_count"
        # A syntax error in `eval` can leave bash unable to see the next reserved word, until it reads a line.
        if [[ ${__sbx_text+set} ]]; then __sbx_line+=$'\n'; fi
        READLINE_LINE=$__sbx_line READLINE_POINT=${#__sbx_line}
        PS1=${PS1//"$__sbx_drawn"}
        if [[ $__sbx_line == *!* || $__sbx_line == *^* ]]; then __sbx_histchars=${histchars-unset} histchars=; fi
    fi
    __sbx_unhush
}

__sbx_begin_redirected() {
    if __sbx_is_piped; then __sbx_drain; fi
    __sbx_mark S
}

# bash shows PS0 before a line runs. It can keep a pointer to the old value, so that is replaced only if it must be.
__sbx_mark_start() {
    local start= own=${PS0-}
    if [[ $2 == drawn ]]; then
        start='\e]7770;@KEY@;S;${__sbx_count};\a'
        shopt -q promptvars || start=${start/'${__sbx_count}'/$__sbx_count}
    elif [[ $1 == key ]]; then
        start='$({ __sbx_begin_redirected; } 2>/dev/null)'
    fi
    own=${own//"$__sbx_start"}
    [[ ${PS0-} == "$own$start" ]] || PS0=$own$start
    __sbx_start=${start:-$__sbx_drawn}
}

# Before the user's own PROMPT_COMMAND, whose output is not the command's.
__sbx_end() {
    if [[ ! -t 1 || ! -t 2 ]] && __sbx_is_piped; then __sbx_drain; fi
    __sbx_mark X
    __sbx_ended=$__sbx_status
}

__sbx_prompt() {
    local way=alias when=now
    if [[ ! -t 1 || ! -t 2 ]] && __sbx_is_piped; then __sbx_drain; fi
    ((__sbx_version >= 501)) || __sbx_status=${__sbx_ended-$__sbx_status}
    if ((__sbx_version >= 404)) && [[ -o emacs || -o vi ]]; then
        if [[ -t 2 ]]; then way=key when=drawn; elif shopt -q promptvars; then way=key; fi
    fi
    ((++__sbx_count))
    builtin printf '\e]7770;@KEY@;D;%s;%s\a\e]7770;@KEY@;E;%s;%s;%s;%s;%s\a' \
        "$__sbx_count" "${PWD-}" "$__sbx_count" "$__sbx_status" "${!-}" "$way" "$when" >/dev/tty
    PS1=${PS1-}
    PS1=${PS1//"$__sbx_drawn"}
    if [[ $when == drawn ]]; then PS1+=$__sbx_drawn; fi
    __sbx_mark_start "$way" "$when"
    if [[ ${__sbx_histchars+saved} && ! ${histchars-set} ]]; then
        if [[ $__sbx_histchars == unset ]]; then unset histchars; else histchars=$__sbx_histchars; fi
    fi
    unset __sbx_histchars __sbx_text __sbx_ended
    if ((${#PROMPT_COMMAND[@]} > 1 || __sbx_version < 501)); then __sbx_repair; fi
    __sbx_unhush
}

# Puts our hooks around the user's. From bash 5.1 on, ours has a place in the array that `PROMPT_COMMAND=…` leaves alone.
__sbx_repair() {
    local own=${PROMPT_COMMAND-} index
    own=${own//"$__sbx_first_hook"}
    if ((__sbx_version < 501)); then
        PROMPT_COMMAND=$__sbx_first_hook${own//$'\n'"$__sbx_last_hook"}$'\n'$__sbx_last_hook
        return
    fi
    local last=7769 has_own=$own
    for index in "${!PROMPT_COMMAND[@]}"; do
        if [[ ${PROMPT_COMMAND[index]} == "$__sbx_last_hook" ]]; then
            unset "PROMPT_COMMAND[$index]"
        elif ((index > 0)); then
            has_own=yes last=$((index > last ? index : last))
        fi
    done
    if [[ $has_own ]]; then PROMPT_COMMAND[0]=$__sbx_first_hook$own; else unset 'PROMPT_COMMAND[0]'; fi
    PROMPT_COMMAND[last + 1]=$__sbx_last_hook
}

for __sbx_keymap in emacs vi-insert vi-command; do
    bind -m "$__sbx_keymap" -x '"\C-^": { __sbx_hush "$_"; } 2>/dev/null; __sbx_load "$_"' 2>/dev/null
done
unset __sbx_keymap
HISTCONTROL=ignorespace${HISTCONTROL:+:$HISTCONTROL}
export -n PS0 PS1 PROMPT_COMMAND
__sbx_repair
__sbx_status=$__sbx_first
{ __sbx_return "$0" && return; } 2>/dev/null
