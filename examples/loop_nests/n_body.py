"""The softened gravitational acceleration of each body by all the others."""

from tensorir.script import tir as T


@T.prim_func
def main(
    Position: T.Buffer(("n", 3), "float64"),
    Mass: T.Buffer(("n",), "float64"),
    Acceleration: T.Buffer(("n", 3), "float64"),
):
    n = Mass.shape[0]
    for i in T.parallel(n):
        ax = 0.0
        ay = 0.0
        az = 0.0
        for j in range(n):
            if j != i:
                dx = Position[j, 0] - Position[i, 0]
                dy = Position[j, 1] - Position[i, 1]
                dz = Position[j, 2] - Position[i, 2]
                squared = dx * dx + dy * dy + dz * dz + 0.01
                pull = Mass[j] / (squared * T.sqrt(squared))
                ax += pull * dx
                ay += pull * dy
                az += pull * dz
        Acceleration[i, 0] = ax
        Acceleration[i, 1] = ay
        Acceleration[i, 2] = az
