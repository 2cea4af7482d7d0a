"""The likeliest states of a hidden Markov model, from log-probabilities."""

from tensorir.script import tir as T

STATES = 300
SYMBOLS = 32
LENGTH = 1000


@T.prim_func
def main(
    Move: T.Buffer((STATES, STATES), "float64"),
    Emit: T.Buffer((STATES, SYMBOLS), "float64"),
    Seen: T.Buffer((LENGTH,), "int32"),
    Score: T.Buffer((LENGTH, STATES), "float64"),
    Path: T.Buffer((LENGTH,), "int32"),
):
    From = T.alloc_buffer((LENGTH, STATES), "int32")
    for s in range(STATES):
        Score[0, s] = Emit[s, Seen[0]]
    for t in range(1, LENGTH):
        for s in range(STATES):
            best = -1e30
            origin = 0
            for p in range(STATES):
                score = Score[t - 1, p] + Move[p, s]
                if score > best:
                    best = score
                    origin = p
            Score[t, s] = best + Emit[s, Seen[t]]
            From[t, s] = origin
    Path[LENGTH - 1] = 0
    for s in range(1, STATES):
        if Score[LENGTH - 1, s] > Score[LENGTH - 1, Path[LENGTH - 1]]:
            Path[LENGTH - 1] = s
    for t in range(LENGTH - 1, 0, -1):
        Path[t - 1] = From[t, Path[t]]
