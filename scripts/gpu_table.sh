#!/bin/bash
# Measures the GPU backend and the CPU's thread scaling, from prebuilt binaries:
#
#   cargo build --release
#   cargo test --release --no-run --test gpu --test conformance   # prints the two test executables
#   GPU_TESTS=PATH CONFORMANCE_TESTS=PATH scripts/gpu_table.sh CORPORA [SECTION...]
#
# CORPORA holds conll2000 and brown as datasets/README.md lays them out. The sections are: tests
# conll 10m brown viterbi 100m threads (default: all). The targets are for an NVIDIA H100 with 16
# cores. A section that fails does not stop the others.
#
#   CHAINCRF         the executable (default: target/release/chaincrf)
#   CHAINCRF_DEVICE  the adapter's index in `chaincrf devices`
#   COMMAND_TIMEOUT  the timeout of one command, in seconds (default: 90)
#   SIZE_DIVISOR     divides every corpus size, to test the script; the results are then meaningless
set -uo pipefail

if [ $# -eq 0 ] || [ ! -d "$1" ]; then
    sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
corpora=$1
shift
[ $# -gt 0 ] || set -- tests conll 10m brown viterbi 100m threads
chaincrf=${CHAINCRF:-$root/target/release/chaincrf}
size_divisor=${SIZE_DIVISOR:-1}
window_template=$root/datasets/templates/window.txt
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

if [ "$size_divisor" -gt 1 ]; then
    echo "Sizes are divided by $size_divisor: the results are not comparable with the targets."
fi

run_with_timeout() {
    timeout --kill-after 5 "${COMMAND_TIMEOUT:-90}" "$@"
}

# Prints the measure $1, its value $2 and its target $3.
print_row() {
    printf '%-56s %-44s %s\n' "$1" "$2" "${3:+target: $3}"
}

# Writes the training file of the corpus $1 to $work_directory/$1.
unpack_corpus() {
    local source=$corpora/$1/train.txt whole=$work_directory/whole
    [ ! -f "$work_directory/$1" ] || return 0
    if [ -f "$source" ]; then cat "$source"; else xz -dc "$source.xz"; fi >"$whole" || return
    head -n $(($(wc -l <"$whole") / size_divisor)) "$whole" >"$work_directory/$1"
}

# Writes $2 copies of conll2000 to $work_directory/$1. Each copy respells the words that occur
# once, so that the vocabulary grows with the corpus.
replicate_corpus() {
    [ ! -f "$work_directory/$1" ] || return 0
    unpack_corpus conll2000 || return
    awk -v copy_count="$2" '
        NR == FNR { word_counts[$1]++; next }
        { lines[FNR] = $0; is_rare[FNR] = NF && word_counts[$1] == 1 }
        END {
            for (copy = 0; copy < copy_count; copy++) {
                infix = copy ? sprintf("%c%c", 97 + copy % 26, 97 + int(copy / 26)) : ""
                for (i = 1; i <= FNR; i++)
                    print (is_rare[i] ? substr(lines[i], 1, 1) infix substr(lines[i], 2) : lines[i])
            }
        }' "$work_directory/conll2000" "$work_directory/conll2000" >"$work_directory/$1"
}

# Runs chaincrf with the arguments, and prints its wall time.
time_command() {
    local start_time
    start_time=$(date +%s%N)
    run_with_timeout "$chaincrf" "$@" >"$work_directory/output" || return
    echo "$((($(date +%s%N) - start_time) / 1000000)) ms"
}

# Trains on the corpus $1 with the other arguments, and writes $work_directory/$1.model. Prints the
# wall time, the iteration count, the objective, and the mean time of the later half of the iterations.
time_training() {
    local corpus=$work_directory/$1 log=$work_directory/log wall_time
    shift
    wall_time=$(time_command train "$corpus" -o "$corpus.model" --quiet --log-json "$log" "$@") || return
    awk -v wall_time="$wall_time" '
        function read_number(key) {
            match($0, "\"" key "\":[-+.e0-9]+")
            return substr($0, RSTART + length(key) + 3, RLENGTH - length(key) - 3) + 0
        }
        /"event":"iteration"/ { end_times[++count] = read_number("seconds") }
        /"event":"done"/ { objective = read_number("objective") }
        END {
            half = int(count / 2)
            iteration_time = (end_times[count] - end_times[half]) / (count - half)
            printf "%s; %d x %.2f ms; F %.1f\n", wall_time, count, 1000 * iteration_time, objective
        }' "$log"
}

# Prints a row for the measure $1 with the target $2. The other arguments are the command that times it.
measure_row() {
    local measure=$1 target=$2 value
    shift 2
    value=$("$@") || { print_row "$measure" "failed with status $?" "$target" && return 1; }
    print_row "$measure" "$value" "$target"
}

# Times tagging the corpus $1 with its model on both backends, and compares the outputs.
measure_tagging() {
    local corpus=$work_directory/$1 gpu_output=$work_directory/gpu-output
    measure_row "$1, tag, GPU" "$2" time_command tag -m "$corpus.model" "$corpus" --backend gpu &&
        mv "$work_directory/output" "$gpu_output" &&
        measure_row "$1, tag, CPU" "" time_command tag -m "$corpus.model" "$corpus" --backend cpu &&
        { cmp "$gpu_output" "$work_directory/output" || echo "The two backends' labels differ."; }
}

run_section() {
    local thread_count
    case $1 in
    tests)
        export CHAINCRF_REQUIRE_GPU=1
        [ -x "${GPU_TESTS:-}" ] && [ -x "${CONFORMANCE_TESTS:-}" ] ||
            { echo "GPU_TESTS and CONFORMANCE_TESTS must name the test executables" >&2 && return 1; }
        run_with_timeout "$GPU_TESTS" --quiet --test-threads 4 &&
            run_with_timeout "$CONFORMANCE_TESTS" --quiet --test-threads 4 gpu::
        ;;
    conll)
        unpack_corpus conll2000 &&
            measure_row "conll2000, defaults" "600 ms" time_training conll2000 --backend gpu &&
            measure_row "conll2000, window template, all pairs, lbfgs" "0.9 ms an iteration" \
                time_training conll2000 --backend gpu -t "$window_template" --features all -a lbfgs
        ;;
    10m)
        replicate_corpus 10m 48 &&
            measure_row "10m, defaults" "3000 ms; 18 ms an iteration" time_training 10m --backend gpu &&
            measure_tagging 10m "800 ms"
        ;;
    brown)
        unpack_corpus brown &&
            measure_row "brown, defaults" "3000 ms" time_training brown --backend gpu &&
            measure_tagging brown "less than the CPU's"
        ;;
    viterbi)
        echo "The target for Viterbi is 600M tokens/s."
        run_with_timeout "$chaincrf" bench --tokens $((10000000 / size_divisor)) --backend gpu \
            --features all --algorithm lbfgs --seconds 15 --skip labels,sizes --quiet
        ;;
    100m)
        replicate_corpus 100m 480 &&
            measure_row "100m, defaults" "13 times the time of 10m" time_training 100m --backend gpu
        ;;
    threads)
        unpack_corpus conll2000 || return
        for thread_count in 1 2 4 8 16; do
            measure_row "conll2000, defaults, CPU, --threads $thread_count" "" \
                time_training conll2000 --backend cpu --threads "$thread_count" || return
        done
        ;;
    *) echo "there is no section $1" >&2 && false ;;
    esac
}

"$chaincrf" devices || exit
exit_status=0
for section; do
    printf '\n== %s\n' "$section"
    run_section "$section" || { exit_status=1 && echo "$section failed"; }
done
exit $exit_status
