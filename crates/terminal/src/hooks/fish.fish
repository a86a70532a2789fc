# Makes an interactive fish take commands from sandboxd, and mark where their output starts and ends. `shell.rs` lists
# the marks. A key puts the command in the line editor's buffer. The shell keeps `$status` around keys and events.

set -l first $status
set -g __sbx_count @COUNT@

function __sbx_mark
    builtin printf '\e]7770;@KEY@;%s;%s;%s\a' $argv[1] $__sbx_count "$argv[2]" >/dev/tty
end

# As in common.sh.
function __sbx_choose
    commandline --replace -- $argv[2]
    if test $argv[1] = eval; or not commandline --is-valid 2>/dev/null
        set -g __sbx_text $argv[2]
        commandline --replace -- 'eval " $__sbx_text"'
        __sbx_mark V
    end
end

function __sbx_load
    set -l fish_trace
    set -l file @DIRECTORY@/@KEY@.$__sbx_count
    test -e $file; and source $file
end

# Handlers run in the order of their definition, and this one is to be the last.
function __sbx_repair
    function __sbx_start --on-event fish_preexec
        __sbx_mark S
    end
end

function __sbx_end --on-event fish_postexec
    __sbx_mark X
end

function __sbx_prompt --on-event fish_prompt
    set -l code $status
    set -g __sbx_count (math $__sbx_count + 1)
    set -e __sbx_text
    __sbx_repair
    __sbx_mark D $PWD
    __sbx_mark E "$code;$last_pid;key;now"
end

for mode in default insert
    bind -M $mode \x1e __sbx_load
end
set -g fish_history ''
read -l stat </proc/$fish_pid/stat
__sbx_mark H (string split ' ' -- (string replace -r '.*\) ' '' -- $stat))[26]

function __sbx_return
    return $argv[1]
end
__sbx_return $first
