#!/bin/sh
# check_symbols.sh NM VARIANT OBJECT
# Fails if the object defines a shared symbol outside the variant's namespace. The linker could pick
# that copy for all callers, and run the variant's instructions on a processor that lacks them.
set -eu
symbols=$("$1" --demangle --defined-only --extern-only "$3")
echo "$symbols" | grep -q "cpu::$2::variant"
! echo "$symbols" | grep -v -e "cpu::$2::" -e gxx_personality
