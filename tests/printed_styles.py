"""Ways in which scripts print their scores.

Each is printed for three rounds. {e} counts from 1, {z} from 0, and {s} in hundreds. {a} to {d} are
four scores. Beside it stand the axis and the names that must be found, and no others.
"""

EPOCHS, FROM_0, STEPS = ("epoch", [1, 2, 3]), ("epoch", [0, 1, 2]), ("step", [100, 200, 300])
LINES = "count", [1, 2, 3]
STYLES = [
    ("step {s}: train loss {a}, val loss {b}", STEPS, "train_loss val_loss"),
    ("iter {s}: loss {a}, time 12.{e}4ms, mfu 3{e}.10%", STEPS, "loss"),
    ("Epoch {z}: loss {a}, accuracy {b}%", FROM_0, "loss accuracy"),
    ("Epoch [{e}/3], Loss: {a}", EPOCHS, "loss"),
    ("Epoch {e:03d} | Loss {a} | Val acc {b} | 1.{e}s", EPOCHS, "loss val_acc"),
    ("epoch={e} train_loss={a} val_f1={b} elapsed=4.{e}", EPOCHS, "train_loss val_f1"),
    ("{{'epoch': {e}, 'loss': {a}, 'eval_runtime': 1.{e}, 'ppl': {b}}}", EPOCHS, "loss ppl"),
    ('{{"step": {s}, "val/loss": {a}, "val/top1": {b}}}', STEPS, "val_loss val_top1"),
    ("{{'loss': np.float64({a}), 'auc': tensor({b}, device='cuda:0')}}", LINES, "loss auc"),
    ("loss tensor({a}, grad_fn=<MeanBackward0>) error {b}", LINES, "loss error"),
    ("Epoch {e}: 100%|█████| 24/24 [00:0{e}<00:00, 21.{e}it/s, loss={a}]", EPOCHS, "loss"),
    ("100%|#####| 5/5 [00:01<00:00, 3.{e}s/it, acc={a}, loss={b}]", LINES, "acc loss"),
    ("Epoch {e}/3\n9/9 [=====] - {e}s 3ms/step - loss: {a} - val_mae: {b}", EPOCHS, "loss val_mae"),
    ("2026-01-3{z} 10:0{e}:11,42{e} - fit - INFO - epoch {e} dice {a}", EPOCHS, "dice"),
    ("[10:0{e}:11] [INFO] it {s} nll: {a} kl: {b}", STEPS, "nll kl"),
    ("| end of epoch {e:3d} | time: 5.{e}2s | valid loss {a:>9} |", EPOCHS, "valid_loss"),
    ("====> Epoch: {e} Average loss: {a}", EPOCHS, "average_loss"),
    ("Epoch {e}\n * Acc@1 {a} Acc@5 {b}", EPOCHS, "acc@1 acc@5"),
    ("Epoch {e}\ntop-1 error {a}%, top 5 error {b}%", EPOCHS, "top1_error top5_error"),
    ("Epoch {e}\nmAP@0.5: {a}  mAP@0.5:0.95: {b}", EPOCHS, "map@0.5 map@0.5_0.95"),
    (
        "Epoch {z}/2\n-----\ntrain Loss: {a} Acc: {b}\nval Loss: {c} Acc: {d}",
        FROM_0,
        "train_loss train_acc val_loss val_acc",
    ),
    (
        "epoch {e} train loss {a} acc {b} | test loss {c} acc {d}",
        EPOCHS,
        "train_loss train_acc test_loss test_acc",
    ),
    ("Epoch {e} loss {a}\nEpoch {e} loss {b} [val]", EPOCHS, "loss val_loss"),
    ("Epoch {e}\nVal Loss: {a} Acc: {b}", EPOCHS, "val_loss val_acc"),
    (
        "epoch {e} loss (train) {a} loss (val) {b} acc (%): {c}",
        EPOCHS,
        "loss_train loss_val val_acc",
    ),
    ("[val] epoch {e}: loss {a}, iou {b}", EPOCHS, "val_loss val_iou"),
    (
        "Epoch {e}\nTraining:\n  loss: {a}\nValidation:\n  loss: {b}",
        EPOCHS,
        "training_loss validation_loss",
    ),
    ("epoch {e}  loss: train {a}, val {b}", EPOCHS, "train_loss val_loss"),
    ("Epoch: {e:03d}, Loss: {a}, Train: {b}, Val: {c}", EPOCHS, "loss train val"),
    (
        "|  ep_rew_mean  | {a}  |\n|  fps | 9{e}1 |\n|  total_timesteps | {s} |",
        STEPS,
        "ep_rew_mean",
    ),
    ("epoch {e} acc {a} (best {b})", EPOCHS, "acc acc_best"),
    ("[{e}/3] Loss_D: {a} Loss_G: {b} D(x): {c}", ("step", [1, 2, 3]), "loss_d loss_g d_x"),
    (
        "Episode {s}\tLast reward: -{a}\tMean: {b}",
        ("episode", STEPS[1]),
        "last_reward last_reward_mean",
    ),
    ("global_step={s}, episodic_return=[{a}]\nSPS: 12{e}", STEPS, "episodic_return"),
    ("Average loss at step {s}: {a}", STEPS, "average_loss"),
    ("After {e} epochs, the model reached {a}% accuracy.", EPOCHS, "accuracy"),
    ("Accuracy of the net on the 10000 test images: {a} %", LINES, "accuracy_net_test_images"),
    ("loss is {a}\nfinished epoch {e}", EPOCHS, "loss"),
    ("PSNR: {a}dB, SSIM: {b} ± 0.0{e}", LINES, "psnr ssim"),
    ("ep{e} loss={a} (0.9{e}) val={b}/0.5{e}", EPOCHS, "loss"),
    ("Round {e}, test accuracy {a}, 3.{e} GB", ("round", [1, 2, 3]), "test_accuracy"),
    (
        "epoch  train_loss  valid_loss  time\n{e}  {a}  {b}  00:0{e}",
        EPOCHS,
        "train_loss valid_loss",
    ),
    ("| step | val loss |\n| {s} | {a} |", STEPS, "val_loss"),
    ("epoch {e} loss {a}\nloss decreased (1.{e} --> 0.{e}), saving", EPOCHS, "loss"),
]
NO_SCORES = """
Saved outputs/run_{e}/model_epoch{e}_acc0.9{e}.pth
Loading /data/shard-000{e}.tar and https://example.org/v1.{e}/x
started at 2026-01-0{e} 10:1{e}:00, took 1.{e}5 s
number of parameters: 1{e}.65M
memory 1{e}.5 GB, GPU 8{e}.5%, throughput 1{e}0.2 img/s
torch 2.{e}.1+cpu on 4 threads
/lib/x.py:1{e}: UserWarning: the loss is 0.{e} and may be wrong
Namespace(lr=0.{e}, loss_weight=0.{e})
loss_scale: 65{e}.0, grad accumulation 4
EarlyStopping counter: {e} out of 5
Found 50{e} images in 10 classes
Downloading: 100%|██████| 9.9{e}M/9.91M [00:01<00:00, 6.{e}MB/s]
loss 0,5{e}
   macro avg   0.9{e}   0.91   0.92   100
learning rate: 0.001
 Average Precision (AP) @[ IoU=0.50 | area= all ] = 0.{e}
"""
