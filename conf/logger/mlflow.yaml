# This needs: pip install mlflow
_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: quintet
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
