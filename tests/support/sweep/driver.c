/* Runs the sweep's kernels between inaccessible pages, natively or under qemu-user.

   stdin holds, for each pair of types, a `struct pair`, three tables of values (the inputs, the
   expected results, and the bits of those to compare) and its cases. stdout gets one line a case:
   empty if the case passed, and otherwise what went wrong. */

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define AREA (1 << 20) /* bytes, of each guard and of the memory between two guards */
#define PATIENCE 60    /* seconds for one case */

typedef int kernel(void *outcome, void *a, void *b, int64_t n, int64_t row);
extern kernel *const kernels[];

struct pair { int64_t values, source_bytes, destination_bytes, cases; };
struct run { int64_t kernel, rows, n, a_transposed, b_transposed; };

static struct pair pair;
static unsigned char *inputs, *expected, *defined, *area_a, *area_b;
static volatile struct { int64_t next, at_end; } *progress; /* shared with the child */

static unsigned char *guarded_area(void) {
  unsigned char *memory = mmap(0, 3 * AREA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory + AREA, AREA, PROT_READ | PROT_WRITE)) abort();
  return memory + AREA;
}

static void *read_table(int64_t count, int64_t bytes) {
  void *table = malloc(count * bytes);
  if (!table || fread(table, bytes, count, stdin) != (size_t)count) abort();
  return table;
}

static uint64_t get(const unsigned char *table, int64_t index, int64_t bytes) {
  uint64_t value = 0;
  memcpy(&value, table + index * bytes, bytes);
  return value;
}

static int64_t cell(const struct run *run, int64_t transposed, int64_t element) {
  return transposed ? element % run->n * run->rows + element / run->n : element;
}

/* `first` is the position in the tables of the first element's value. */
static int passes(const struct run *run, int at_end, int64_t first) {
  int64_t size = run->rows * run->n, from = pair.source_bytes, to = pair.destination_bytes;
  unsigned char *a = area_a + at_end * (AREA - size * from);
  unsigned char *b = area_b + at_end * (AREA - size * to);
  for (int64_t e = 0; e < size; e++) {
    int64_t value = (first + e) % pair.values;
    uint64_t wrong = ~get(expected, value, to); /* so that a missing store shows */
    memcpy(a + cell(run, run->a_transposed, e) * from, inputs + value * from, from);
    memcpy(b + cell(run, run->b_transposed, e) * to, &wrong, to);
  }
  progress->at_end = at_end;
  /* Last row first, so that nothing repairs a store that ran into the next row. */
  for (int64_t row = run->rows - 1; row >= 0; row--) kernels[run->kernel](0, a, b, run->n, row);
  for (int64_t e = 0; e < size; e++) {
    int64_t value = (first + e) % pair.values;
    uint64_t got = get(b, cell(run, run->b_transposed, e), to), want = get(expected, value, to);
    if ((got ^ want) & get(defined, value, to)) {
      printf("row %" PRId64 ", element %" PRId64 ": %#" PRIx64 " gave %#" PRIx64 ", not %#" PRIx64,
             e / run->n, e % run->n, get(inputs, value, from), got, want);
      return 0;
    }
  }
  return 1;
}

/* In a child process, until the cases end or one of them kills it. */
static void run_remaining(const struct run *runs) {
  for (; progress->next < pair.cases; progress->next++) {
    int64_t first = progress->next * 37;
    alarm(PATIENCE);
    if (passes(runs + progress->next, 0, first)) passes(runs + progress->next, 1, first + 499);
    putchar('\n');
  }
  _exit(0);
}

static void run_all(const struct run *runs) {
  for (progress->next = 0; progress->next < pair.cases;) {
    int status;
    pid_t child = fork();
    if (!child) run_remaining(runs);
    if (child < 0 || waitpid(child, &status, 0) < 0) abort();
    if (!WIFSIGNALED(status)) continue;
    printf("%s, with a guard page at the arrays' %s\n", strsignal(WTERMSIG(status)),
           progress->at_end ? "end" : "start");
    progress->next++;
  }
}

int main(void) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  setvbuf(stdout, 0, _IOLBF, 0);
  progress = mmap(0, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  area_a = guarded_area(), area_b = guarded_area();
  while (fread(&pair, sizeof pair, 1, stdin)) {
    inputs = read_table(pair.values, pair.source_bytes);
    expected = read_table(pair.values, pair.destination_bytes);
    defined = read_table(pair.values, pair.destination_bytes);
    struct run *runs = read_table(pair.cases, sizeof *runs);
    run_all(runs);
    free(inputs), free(expected), free(defined), free(runs);
  }
  return 0;
}
