import numpy as np
import pytest
from qiskit.primitives import StatevectorEstimator
from sklearn.base import clone
from sklearn.callback import ScoringMonitor
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

from qiskit_learnobs import QNNClassifier, QNNRegressor

X, y = load_iris(return_X_y=True)


@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_all_of_check_estimator(kind):
    tags = get_tags(kind())
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score
    assert not tags.non_deterministic
    results = check_estimator(kind(), on_fail=None)
    assert len(results) > 50
    assert [
        (each["check_name"], each["exception"]) for each in results if each["status"] == "failed"
    ] == []


def test_grid_search_over_a_pipeline_in_two_processes():
    pipeline = make_pipeline(StandardScaler(), QNNClassifier(random_state=0))
    grid = {"qnnclassifier__shots": [None, 64]}
    search = GridSearchCV(pipeline, grid, cv=3, n_jobs=2, error_score="raise").fit(X, y)
    assert search.cv_results_["mean_test_score"].min() > 0.88


def test_a_clone_shares_a_live_backend():
    backend = StatevectorEstimator()
    original = QNNClassifier(backend=backend)
    assert clone(original).backend is backend
    assert original.backend is backend


def test_partial_fit_takes_a_batch_of_one_class():
    model = QNNClassifier(random_state=0).partial_fit(X[:3], [0, 0, 0], classes=[0, 1])
    assert model.predict_proba(X[:5]).shape == (5, 2)
    with pytest.raises(ValueError, match="label 2"):
        model.partial_fit(X[:1], [2])


def test_partial_fit_learns_and_keeps_its_first_scaling():
    model = QNNClassifier(random_state=0).partial_fit(X[::2], y[::2], classes=[0, 1, 2])
    encoding = model.encoding_
    for _ in range(15):
        model.partial_fit(X, y)
    assert model.encoding_ is encoding
    assert [epoch["epoch"] for epoch in model.history_] == list(range(1, 17))
    assert model.usage_.jobs == model.history_[-1]["jobs"] == 4 + 15 * 8
    assert model.score(X, y) > 0.9


def test_scikit_learns_callbacks_see_a_working_model_at_each_step():
    monitor = ScoringMonitor(scoring_train="accuracy")
    model = QNNClassifier(
        "layered", solver="gradient", batch_size=150, max_epochs=3, random_state=0
    )
    model.set_callbacks(monitor).fit(X, y)
    steps = [row for row in monitor.get_logs().train_scores if row["task_name"] == "step"]
    assert len(steps) == 3
    assert steps[-1]["accuracy"] == np.mean(model.predict(X) == y)
