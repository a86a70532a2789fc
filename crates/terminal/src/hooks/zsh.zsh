# In zsh, a widget puts the command in the line editor's buffer. The shell keeps `$?` and pipestatus around hooks.

typeset -g __sbx_drawn=$'%{\e]7770;@KEY@;P;0;\a%}' __sbx_eol= __sbx_restore=

__sbx_load() {
    { __sbx_hush; set +x; } 2>/dev/null
    if [[ -e @DIRECTORY@/@KEY@.$__sbx_count ]]; then
        local __sbx_line
        . "@DIRECTORY@/@KEY@.$__sbx_count"
        BUFFER=$__sbx_line CURSOR=${#__sbx_line}
        __sbx_as_script
    fi
    { __sbx_unhush; } 2>/dev/null
}

# Until the line has been read, `!` is not history and `#` starts a comment.
__sbx_as_script() {
    __sbx_restore=${__sbx_restore:-"histchars=${(q)histchars};"}
    if [[ ! -o interactive_comments ]]; then __sbx_restore+='unsetopt interactive_comments;'; fi
    histchars=$'\0\0#'
    setopt interactive_comments
}

# Before each prompt, zsh shows whether the output ended its line. That is where the output ends.
__sbx_mark_eol() {
    local own=${PROMPT_EOL_MARK-%B%S%#%s%b}
    own=${own#"$__sbx_eol"}
    __sbx_eol=$'%{\e]7770;@KEY@;T;'$__sbx_count$';\a%}'
    PROMPT_EOL_MARK=$__sbx_eol$own
}

__sbx_start() {
    {
        __sbx_hush
        eval "$__sbx_restore"
        __sbx_restore= PS1=${PS1//"$__sbx_drawn"}
        if [[ -o zle ]]; then __sbx_mark S; fi
        __sbx_unhush
    } 2>/dev/null
}

__sbx_end() {
    { __sbx_hush; set +x; } 2>/dev/null
    if __sbx_is_piped; then __sbx_drain; fi
    __sbx_mark X
    { __sbx_unhush; } 2>/dev/null
}

__sbx_prompt() {
    {
        __sbx_hush
        # A start-up file may have set it since the hooks were read.
        [[ $__sbx_count != 0 ]] || unset HISTFILE
        eval "$__sbx_restore"
        __sbx_restore= __sbx_text= __sbx_count=$((__sbx_count + 1)) PS1=${PS1//"$__sbx_drawn"}
        __sbx_mark D "${PWD-}"
        if [[ -o zle ]]; then
            PS1+=$__sbx_drawn
            __sbx_mark E "$__sbx_status;$!;key;drawn"
            __sbx_bind
        else
            __sbx_mark E "$__sbx_status;$!;alias;now"
        fi
        __sbx_repair
        __sbx_unhush
    } 2>/dev/null
}

__sbx_bind() {
    emulate -L zsh
    local keymap
    for keymap in main vicmd; do bindkey -M $keymap '^^' __sbx_load; done
}

__sbx_repair() {
    emulate -L zsh
    typeset -ga precmd_functions preexec_functions
    precmd_functions=(__sbx_end ${precmd_functions:#__sbx_*} __sbx_prompt)
    preexec_functions=(${preexec_functions:#__sbx_*} __sbx_start)
    __sbx_mark_eol
}

zle -N __sbx_load
# This comes after the hooks of the first prompt, which a start-up file may have replaced.
sched +0 '[[ $__sbx_count != 0 ]] || __sbx_prompt'
__sbx_repair
__sbx_status=$__sbx_first
{ __sbx_return "$0" && return; } 2>/dev/null
