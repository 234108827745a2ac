/* Runs the model twice on the sample in known_answer.h, and compares its outputs with the answer there.
 * Returns 0 if they are equal, 1 if they differ, and 2 after an error. */
#include "board.h"
#include "systola_convert.h"

/* The model's own type: floats where the tensor has `is_float`, and else the bytes of its codes. */
typedef struct sample {
    const void *values;
    size_t size;
} sample;

#include "known_answer.h"

#ifndef KNOWN_ANSWER_FEED
#define KNOWN_ANSWER_FEED SYSTOLA_FEED_AUTO
#endif
#define RUNS 2

/* An array cannot be empty. */
#define AT_LEAST_1(size) ((size) ? (size) : 1)
static SYSTOLA_ALIGNED uint8_t input[AT_LEAST_1(KNOWN_MODEL(INPUT_SIZE))];
static SYSTOLA_ALIGNED uint8_t output[KNOWN_MODEL(OUTPUT_SIZE)];
static SYSTOLA_ALIGNED uint8_t scratch[AT_LEAST_1(KNOWN_MODEL(SCRATCH_SIZE))];
static float reals[AT_LEAST_1(KNOWN_ANSWER_FLOATS)];

static systola_device device;
static systola_model model;
static systola_job job;

static void print_number(uint32_t number) {
    const char digit[] = {(char)('0' + number % 10), 0};
    if (number >= 10) print_number(number / 10);
    board_print(digit);
}

static void print(const char *before, uint32_t number, const char *after) {
    board_print(before);
    print_number(number);
    board_print(after);
}

static systola_status set_up(void) {
    static const systola_buffers buffers = {input, sizeof input, output, sizeof output, scratch, sizeof scratch};
    char differences[128];
    systola_status status;

    if ((status = systola_load(&model, KNOWN_ANSWER_BLOB, sizeof KNOWN_ANSWER_BLOB)) != SYSTOLA_OK) return status;
    if ((status = systola_open(&device, board_platform())) != SYSTOLA_OK) return status;
    if (systola_check(&device, &model, differences, sizeof differences) != SYSTOLA_OK) {
        board_print("model vs NPU: ");
        board_print(differences);
        board_print("\n");
    }
    return systola_bind(&job, &device, &model, &buffers, KNOWN_ANSWER_FEED);
}

static systola_status set_inputs(void) {
    for (uint32_t index = 0; index < model.input_count; index++) {
        const sample *given = &known_inputs[index];
        uint8_t *codes = systola_input_data(&job, index);
        systola_tensor tensor;
        systola_status status = systola_input(&model, index, &tensor);

        if (status == SYSTOLA_OK && tensor.is_float)
            status = systola_set_input(&job, index, given->values, given->size / sizeof(float));
        if (status != SYSTOLA_OK) return status;
        for (size_t at = 0; !tensor.is_float && at < given->size; at++)
            codes[at] = ((const uint8_t *)given->values)[at];
    }
    return SYSTOLA_OK;
}

/* The first of the largest 8-bit or 16-bit codes. */
static uint32_t largest(const systola_tensor *tensor, const uint8_t *bytes) {
    const uint32_t sign = tensor->type == SYSTOLA_UINT8 ? 0 : 0x80;
    uint32_t best = 0, best_key = 0;

    for (uint32_t at = 0; at < tensor->count; at++) {
        const uint32_t key =
            tensor->type == SYSTOLA_INT16 ? (bytes[2 * at + 1] ^ sign) << 8 | bytes[2 * at] : bytes[at] ^ sign;
        if (key > best_key) best = at, best_key = key;
    }
    return best;
}

/* Adds the outputs that differ to `wrong`. */
static systola_status compare_outputs(int predict, uint32_t *wrong) {
    for (uint32_t index = 0; index < model.output_count; index++) {
        const uint8_t *codes = systola_output_data(&job, index), *expected = known_outputs[index].values, *found;
        size_t at = 0;
        systola_tensor tensor;
        systola_status status = systola_output(&model, index, &tensor);

        if (status == SYSTOLA_OK && tensor.is_float) status = systola_get_output(&job, index, reals, tensor.count);
        if (status != SYSTOLA_OK) return status;
        found = tensor.is_float ? (const uint8_t *)reals : codes;
        while (at < known_outputs[index].size && found[at] == expected[at]) at++;
        if (at < known_outputs[index].size) {
            print("output ", index, " differs from the known answer");
            print(" at element ", (uint32_t)(at / (known_outputs[index].size / tensor.count)), "\n");
            ++*wrong;
        }
        if (predict && tensor.type <= SYSTOLA_INT16) {
            print("output ", index, ": prediction ");
            print("", largest(&tensor, codes), ", the largest");
            print(" of ", tensor.count, " values\n");
        }
    }
    return SYSTOLA_OK;
}

static systola_status run(uint32_t number, uint32_t *wrong) {
    systola_counters counters;
    systola_timing timing;
    systola_status status;

    /* The second run must not pass on what the first has left. */
    for (size_t at = 0; at < sizeof output; at++) output[at] = (uint8_t)~output[at];
    /* The NPU's watchdog ends a run in which nothing moves. */
    if ((status = systola_run(&job, SYSTOLA_FOREVER, NULL, &timing)) != SYSTOLA_OK) return status;
    if ((status = systola_read_counters(&device, &counters)) != SYSTOLA_OK) return status;
    print("run ", number, job.feed == SYSTOLA_FEED_DMA ? " (dma): " : " (mmio): ");
    print("", counters.cycles, " NPU cycles");
    if (timing.inference) print(", ", timing.inference, " CPU cycles from start to result");
    board_print("\n");
    return compare_outputs(number == RUNS, wrong);
}

int main(void) {
    uint32_t wrong = 0;
    systola_status status = set_up();

    if (status == SYSTOLA_OK) status = set_inputs();
    for (uint32_t number = 1; number <= RUNS && status == SYSTOLA_OK; number++) status = run(number, &wrong);
    systola_close(&device);
    if (status != SYSTOLA_OK) {
        board_print("error: ");
        board_print(systola_status_string(status));
        board_print("\n");
        if (status == SYSTOLA_ERROR_FAULT) {
            print("fault code ", job.fault.code, "");
            print(", source ", job.fault.source, "");
            print(", command ", job.fault.command, "\n");
        }
        return 2;
    }
    board_print(wrong ? "FAIL\n" : "PASS: the outputs equal the known answer bit for bit\n");
    return wrong != 0;
}
