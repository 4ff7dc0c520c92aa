#include "base/options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arena.h"

#define VARIABLE_PREFIX "ONNXRUNTIME_EP_MLX_"

typedef struct {
  const char *word;
  int64_t value;
} Word;

static const Word devices[] = {{"auto", DEVICE_AUTO},
                               {"gpu", DEVICE_GPU},
                               {"cpu", DEVICE_CPU},
                               {"off", DEVICE_OFF},
                               {"cuda", DEVICE_GPU},
                               {"metal", DEVICE_GPU},
                               {"rocm", DEVICE_GPU},
                               {"webgpu", DEVICE_GPU},
                               {"directml", DEVICE_GPU},
                               {"coreml", DEVICE_GPU},
                               {0}};
static const Word precisions[] = {
    {"exact", PRECISION_EXACT}, {"tf32", PRECISION_TF32}, {"fp16", PRECISION_FP16}, {0}};
static const Word kv_caches[] = {{"host", KV_CACHE_HOST}, {"mirror", KV_CACHE_MIRROR}, {0}};
static const Word additions[] = {{"cpu", ADDED_ON_CPU}, {"model", ADDED_AS_MODEL}, {0}};
static const Word switches[] = {{"1", 1},   {"0", 0},   {"true", 1}, {"false", 0}, {"on", 1},
                                {"off", 0}, {"yes", 1}, {"no", 0},   {0}};
static const Word units[] = {{"", 1},
                             {"b", 1},
                             {"kb", 1000},
                             {"mb", 1000000},
                             {"gb", 1000000000},
                             {"tb", 1000000000000},
                             {"kib", 1 << 10},
                             {"mib", 1 << 20},
                             {"gib", 1 << 30},
                             {"tib", 1LL << 40},
                             {"k", 1 << 10},
                             {"m", 1 << 20},
                             {"g", 1 << 30},
                             {"t", 1LL << 40},
                             {0}};

typedef enum { KIND_WORD, KIND_SWITCH, KIND_NUMBER, KIND_SIZE, KIND_PATH } Kind;

typedef struct {
  const char *name;
  Kind kind;
  size_t offset;
  const Word *words;
} Option;

#define OPTION(name, kind, words) \
  { #name, kind, offsetof(Options, name), words }

static const Option known_options[] = {
    OPTION(device, KIND_WORD, devices),
    OPTION(device_id, KIND_NUMBER, NULL),
    OPTION(precision, KIND_WORD, precisions),
    OPTION(enable_compile, KIND_SWITCH, switches),
    OPTION(cache_limit_bytes, KIND_SIZE, NULL),
    OPTION(memory_limit_bytes, KIND_SIZE, NULL),
    OPTION(verbose, KIND_SWITCH, switches),
    OPTION(claim_debug, KIND_SWITCH, switches),
    OPTION(dump_ir, KIND_PATH, NULL),
    OPTION(wired_limit_bytes, KIND_SIZE, NULL),
    OPTION(kv_cache, KIND_WORD, kv_caches),
    OPTION(added_initializers, KIND_WORD, additions),
    OPTION(device_tensors, KIND_SWITCH, switches),
    OPTION(trace, KIND_PATH, NULL),
    OPTION(trace_fine, KIND_SWITCH, switches),
    OPTION(gpu_capture, KIND_PATH, NULL),
    OPTION(gpu_capture_eval, KIND_NUMBER, NULL),
};

static const Options defaults = {
    .enable_compile = true, .cache_limit_bytes = 1 << 30, .memory_limit_bytes = INT64_MAX};

typedef struct {
  Arena arena;
  const char *provider;
  const OptionEntry *entries;
  size_t count;
  Options *options;
} Parser;

// NULL if nothing is left.
static const char *trim(Arena *arena, const char *value) {
  if (!value) return NULL;
  while (isspace((unsigned char)*value)) value++;
  int length = (int)strlen(value);
  while (length && isspace((unsigned char)value[length - 1])) length--;
  return length ? arena_format(arena, "%.*s", length, value) : NULL;
}

static const Word *find_word(const Word *words, const char *text) {
  for (; words->word; words++)
    if (!strcasecmp(words->word, text)) return words;
  return NULL;
}

// Reads digits by hand, as strtod follows the host's locale. Negative if `text` is no amount.
static int64_t parse_amount(const char *text, bool is_size) {
  if (!isdigit((unsigned char)*text)) return -1;
  double amount = 0, divisor = 1;
  for (; isdigit((unsigned char)*text); text++) amount = 10 * amount + (*text - '0');
  if (is_size && *text == '.')
    for (text++; isdigit((unsigned char)*text); text++) {
      amount = 10 * amount + (*text - '0');
      divisor *= 10;
    }
  while (*text == ' ') text++;
  const Word *unit = is_size || !*text ? find_word(units, text) : NULL;
  amount = unit ? amount * (double)unit->value / divisor : -1;
  return amount < 0x1p63 ? (int64_t)amount : -1;
}

static _Noreturn void refuse(Parser *p, const Option *option, const char *source,
                             const char *value) {
  Text accepted = {.arena = &p->arena};
  for (const Word *word = option->words; word && word->word; word++)
    text_add(&accepted, "%s%s", accepted.length ? ", " : "one of ", word->word);
  if (option->kind == KIND_NUMBER) text_add(&accepted, "a whole number from 0");
  if (option->kind == KIND_SIZE) text_add(&accepted, "bytes, or a size such as 512MB or 2 GiB");
  if (option->kind == KIND_PATH) text_add(&accepted, "a path of under %d bytes", MAX_OPTION_PATH);
  arena_raise(&p->arena, fail(STATUS_INVALID, "%s is \"%s\", but must be %s", source, value,
                              text_chars(&accepted)));
}

static int64_t parse_value(Parser *p, const Option *option, const char *source, const char *text) {
  const Word *word = option->words ? find_word(option->words, text) : NULL;
  int64_t value = word            ? word->value
                  : option->words ? -1
                                  : parse_amount(text, option->kind == KIND_SIZE);
  if (value < 0) refuse(p, option, source, text);
  return value;
}

// What follows "ep.<owner>." in `key`, or NULL.
static const char *name_under(Parser *p, const char *key, const char *owner) {
  const char *prefix = arena_format(&p->arena, "ep.%s.", owner);
  return strncasecmp(key, prefix, strlen(prefix)) ? NULL : trim(&p->arena, key + strlen(prefix));
}

static const char *find_entry(Parser *p, const char *owner, const char *name) {
  for (size_t i = 0; i < p->count; i++) {
    const char *found = name_under(p, p->entries[i].key, owner);
    if (found && !strcasecmp(found, name)) return trim(&p->arena, p->entries[i].value);
  }
  return NULL;
}

static void read_option(Parser *p, const Option *option) {
  const char *source = arena_format(&p->arena, "option %s", option->name);
  const char *text = find_entry(p, p->provider, option->name);
  if (!text) text = find_entry(p, "mlx", option->name);
  if (!text) {
    char *name = arena_format(&p->arena, VARIABLE_PREFIX "%s", option->name);
    for (char *c = name; *c; c++)
      if (*c >= 'a' && *c <= 'z') *c += 'A' - 'a';
    source = name;
    text = trim(&p->arena, getenv(name));
  }
  if (!text) return;
  void *field = (char *)p->options + option->offset;
  p->options->device_tensors_is_given |= field == &p->options->device_tensors;
  if (option->kind == KIND_PATH) {
    if (snprintf(field, MAX_OPTION_PATH, "%s", text) >= MAX_OPTION_PATH)
      refuse(p, option, source, text);
    return;
  }
  int64_t value = parse_value(p, option, source, text);
  switch (option->kind) {
    case KIND_WORD: *(int *)field = (int)value; break;
    case KIND_SWITCH: *(bool *)field = value; break;
    default: *(int64_t *)field = value;
  }
}

static void refuse_unknown(Parser *p, const char *name) {
  Text names = {.arena = &p->arena};
  for (int i = 0; i < COUNT_OF(known_options); i++) {
    if (!strcasecmp(name, known_options[i].name)) return;
    text_add(&names, "%s%s", i ? ", " : "", known_options[i].name);
  }
  arena_raise(&p->arena,
              fail(STATUS_INVALID, "unknown option \"%s\"; the options are %s", name, names.chars));
}

static bool variable_is_on(Parser *p, const char *name) {
  const char *text = trim(&p->arena, getenv(name));
  return text && parse_value(p, &(Option){.kind = KIND_SWITCH, .words = switches}, name, text);
}

static void parse(void *context) {
  Parser *p = context;
  for (size_t i = 0; i < p->count; i++) {
    const char *name = name_under(p, p->entries[i].key, p->provider);
    if (name) refuse_unknown(p, name);
  }
  p->options->trace_fine = variable_is_on(p, "ONNX_GENAI_MLX_TRACE_FINE");
  for (int i = 0; i < COUNT_OF(known_options); i++) read_option(p, &known_options[i]);
  if (variable_is_on(p, VARIABLE_PREFIX "NO_COMPILE")) p->options->enable_compile = false;
}

Status options_parse(const char *provider, const OptionEntry *entries, size_t count,
                     Options *out_options) {
  *out_options = defaults;
  Parser parser = {
      .provider = provider, .entries = entries, .count = count, .options = out_options};
  Status status = arena_try(&parser.arena, parse, &parser);
  arena_deinit(&parser.arena);
  return status;
}

const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && value[strspn(value, " \t")] ? value : NULL;
}
