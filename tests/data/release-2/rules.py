from perceptron_sim import learning_rule


@learning_rule(state={"gain": 1.0})
def annealing(h, gain, speed=0.5):
    wrong = 1.0 if h <= 0 else 0.0
    return gain * wrong, speed * gain * (2 * wrong - gain)
