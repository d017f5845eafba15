"""TensorFlow graphs, plain and with its dedicated ops. Its XLA path is the one that JAX takes."""

import types

import tensorflow as tf

from bench import fitness, formulas, processes

VERSION = tf.__version__
tf.config.threading.set_intra_op_parallelism_threads(processes.threads())
fitness.check_tensorflow(processes.threads())

XP = types.SimpleNamespace(
    relu=tf.nn.relu,
    reshape=tf.reshape,
    sum=tf.reduce_sum,
    where=lambda mask, *choices: tf.where(mask, *(tf.cast(c, tf.float32) for c in choices)),
)

tensor = tf.constant


def array(tensor):
    return tensor.numpy()


def _sum_to(x, shape):
    """With BiasAddGrad where it applies, and otherwise in float32 whatever the dtype."""
    if formulas.reduced_axes(x.shape, shape) == tuple(range(len(x.shape) - 1)):
        return tf.raw_ops.BiasAddGrad(out_backprop=x)
    return tf.cast(formulas.sum_to(XP, tf.cast(x, tf.float32), shape), x.dtype)


def _grad_bias_tanh(g, y, _one):
    d = tf.raw_ops.TanhGrad(y=y, dy=g)
    return d, tf.raw_ops.BiasAddGrad(out_backprop=d)


TUNED = {
    "add relu": [lambda a, b: tf.nn.relu(tf.nn.bias_add(a, b))],
    "add_n": [lambda *terms: tf.add_n(terms)],
    "sum_to": [_sum_to],
    "mul sub mul sum_to": [_grad_bias_tanh],
}


def spellings(workload):
    return [tf.function(f, autograph=False) for f in formulas.with_tuned(XP, workload, TUNED)]
