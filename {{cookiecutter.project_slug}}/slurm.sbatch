#!/bin/bash
# sbatch slurm.sbatch [key=value ...]
# Near its time limit the run saves, and the job requeues itself and continues.
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# On GPUs, add one for each task: --gpus-per-node=2

# A requeued job keeps its number, and so its folder.
srun --kill-on-bad-exit python train.py "hydra.run.dir=outputs/slurm/$SLURM_JOB_ID" "$@"
status=$?
if ((status == 128 + $(kill -l USR1))); then
    # In an array, one task's own number is also that of the whole array.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
