_target_: models.cnn.CNN
channels: [32, 64, 128] # a stage each; the image is halved in every stage
depth: 1 # convolutions in each stage after the first
dropout: 0.1
mirror: false # when scoring, average over each image and its mirror image; goes with data.flip
