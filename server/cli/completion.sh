# shellcheck shell=bash disable=SC2154
# `coppice --bash-completion` prints two tables before this, by command: its operands as the help shows them, and its
# flags as FLAG=VALUE_NAME.

# Offers the lines of stdin that begin with the current word. compgen would expand them.
_coppice_offer() {
    local word
    while read -r word _; do
        [[ $word =~ ^[[:alnum:]_./:-]+$ && $word == "${COMP_WORDS[COMP_CWORD]}"* ]] && COMPREPLY+=("$word")
    done
    return 0
}

_coppice_offer_all() {
    _coppice_offer < <(printf '%s\n' "$@")
}

_coppice_offer_value() {
    local choices
    case $1 in
    DIR | FOLDER) compopt -o dirnames 2>/dev/null ;;
    FILE | PATH) compopt -o default 2>/dev/null ;;
    SANDBOX) _coppice_offer < <("${COMP_WORDS[0]}" ls 2>/dev/null | tail -n +2) ;;
    SNAPSHOT) _coppice_offer < <("${COMP_WORDS[0]}" ls --snapshots --json 2>/dev/null | grep -o '"tag":"[^"]*' | cut -c8-) ;;
    NODE | TEMPLATE) _coppice_offer_value SANDBOX && _coppice_offer_value SNAPSHOT ;;
    *'|'*) IFS='|' read -ra choices <<<"$1" && _coppice_offer_all "${choices[@]}" ;;
    esac
    return 0
}

# Takes the forms that the operands may have, and those already typed.
_coppice_offer_operand() {
    local form names name forms
    IFS='|' read -ra forms <<<"$1"
    shift
    for form in "${forms[@]}"; do
        read -ra names <<<"$form"
        [[ ${names[0]} != [a-z]* || $# == 0 || $1 == "${names[0]}" ]] || continue
        name=${names[$#]-}
        [[ $name || ${names[-1]} != *...* ]] || name=${names[-1]}
        if [[ $name == [a-z]* ]]; then
            _coppice_offer_all "$name"
        else
            _coppice_offer_value "${name//[^A-Z]/}"
        fi
    done
}

_coppice() {
    local command=${COMP_WORDS[1]} flags flag word value_name='' operands=()
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _coppice_offer_all "${!_coppice_flags[@]}" --help --version
        return
    fi
    [[ $command =~ ^[a-z]+$ && ${_coppice_flags[$command]-} ]] || return 0
    read -ra flags <<<"${_coppice_flags[$command]}"
    for word in "${COMP_WORDS[@]:2:COMP_CWORD-2}"; do
        if [[ $value_name ]]; then
            [[ $word == = ]] || value_name=''
        elif [[ $word == -?* ]]; then
            for flag in "${flags[@]}"; do
                [[ $flag == "$word="* ]] && value_name=${flag#*=}
            done
        else
            operands+=("$word")
        fi
    done
    if [[ $value_name ]]; then
        _coppice_offer_value "$value_name"
    elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
        _coppice_offer_all "${flags[@]%%=*}"
    else
        _coppice_offer_operand "${_coppice_operands[$command]}" "${operands[@]}"
    fi
}

complete -F _coppice coppice
