"""CPU engines that store the teacher and the student as explicit N-vectors.

Both engines extend `explicit.ExplicitEngine`:

- `general.GeneralWeightsEngine` supports every model. Its kernel is engines/step.py with the vector
  operations of algebra.py, which calls student_vectors.py and vector_arithmetic.py.
- `bit_pass.BitPassEngine` is the fast path for one unit with binary inputs. Read bit_state.py for
  its data layout, then bit_steps.py, bit_sweep.py and bit_maintenance.py.

They share initialization.py (the vectors at α = 0), inputs.py (random inputs), examples.py (stored
examples), and products.py with bit_products.py (the fields of stored examples).

The symbols are those of docs/model.md: ξ is an input, B the teacher, J a student unit's weights,
Q = J·J/N, and C = (1, …, 1) the axis of a pair of clusters. The *axes* are F orthogonal vectors of
length √N that span the teacher and the cluster centres. A vector's *residual* is its part that is
orthogonal to the axes.

In compiled code, `args` holds the kernel's arguments, and `state` is the record of a group of
students, with one student in each lane. `i` indexes a lane of `state`, and `student` indexes the
same student in the arrays of `args`. `k` indexes a unit, `f` an axis and `w` a student's vector.
"""
