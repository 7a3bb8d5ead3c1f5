def margin(x, kappa=0.5):
    return 1.0 if x < kappa else 0.0
