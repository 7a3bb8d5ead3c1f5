"""The summary table that a run prints."""


def test_table_omits_uninformative_columns_and_best_marker(psim):
    command_line = "output-noise --inputs gaussian --students 4 --alphas 1 --seed 1 --force -o a.h5"
    n_table = psim(f"{command_line} --lam 0 --sweep n=20,30").stdout
    lam_table = psim(f"{command_line} --sweep lam=0,0.15").stdout
    assert "best" not in n_table and "eps_p" not in n_table
    assert "best" in lam_table and "eps_p_mean" in lam_table
