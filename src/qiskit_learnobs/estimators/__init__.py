"""The scikit-learn estimators, their plans and their model files."""

from qiskit_learnobs.estimators.arguments import Arguments
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.observable import ObservableClassifier, ObservableRegressor
from qiskit_learnobs.estimators.plan import Plan
from qiskit_learnobs.estimators.prediction import Prediction
from qiskit_learnobs.estimators.qnn import Progress, QNNClassifier, QNNEstimator, QNNRegressor
from qiskit_learnobs.estimators.storage import from_dict, load

__all__ = [
    "Arguments",
    "Model",
    "ObservableClassifier",
    "ObservableRegressor",
    "Plan",
    "Prediction",
    "Progress",
    "QNNClassifier",
    "QNNEstimator",
    "QNNRegressor",
    "from_dict",
    "load",
]
