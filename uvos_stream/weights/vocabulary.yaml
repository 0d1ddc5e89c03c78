# The classes that compete with a text prompt. A prompt does not have to be listed here.
# Each line maps categories (left) to class names (right). A class also matches its categories.
# Names that imply a second object, such as "rider", are omitted, because the horse would match too.
# `make weights` embeds the class names in vocabulary.safetensors.
person, people, human, pedestrian, everyone: person, man, woman, child, baby, dancer, athlete, worker, person's head, person's arm, person's legs, person from behind, crowd of people
men: man
women: woman
children, kid: child, baby
animal, wildlife, mammal: horse, cow, sheep, goat, pig, deer, bear, elephant, giraffe, zebra, camel, monkey, lion, tiger, fox, rabbit, squirrel, rhinoceros, kangaroo, seal, dolphin, rat
animal, pet, mammal: dog, cat
animal, wildlife, bird: bird, duck, goose, swan, chicken, parrot, pigeon, seagull, flamingo, penguin, eagle
animal, wildlife: fish, turtle, snake, lizard, frog
animal, insect: insect, butterfly, bee, spider
vehicle, car, automobile: car, taxi, race car, suv, minivan
vehicle, truck, lorry: truck, pickup truck
vehicle, bike: bicycle
vehicle, motorcycle, motorbike: motorcycle, motor scooter
vehicle, aircraft, plane, aeroplane: airplane
vehicle, aircraft: helicopter, drone
vehicle, boat, ship: boat, sailboat, kayak
vehicle, train: train, tram
vehicle: van, bus, tractor, excavator, cart
furniture: chair, sofa, bench, table, desk, bed, cabinet, shelf, stool
couch: sofa
food, fruit: apple, banana, orange, fruit
food: food, pizza, sandwich, cake, doughnut, bread, vegetable, meat
tableware: bottle, cup, wine glass, bowl, plate, fork, knife, spoon, pot, can
bag, luggage: backpack, handbag, suitcase, shopping bag
clothing, clothes: hat, helmet, shoe, clothes on a hanger
device, electronics: television, computer monitor, laptop, keyboard, computer mouse, phone, remote control, camera, loudspeaker
tv, screen: television, computer monitor
appliance: refrigerator, oven, microwave, sink, toilet, lamp, fan
toy: toy, teddy bear, doll, balloon
sports equipment: ball, skateboard, surfboard, snowboard, skis, tennis racket, baseball bat, frisbee, kite, parachute, stick
plant: tree, bush, potted plant, flower
street furniture: traffic light, sign, pole, fence, fire hydrant, traffic cone, bin, street lamp, statue
object: umbrella, stroller, wheelchair, box, basket, book, paper, clock, vase, pillow, blanket, towel, picture frame, mirror, flag, tent, guitar, tool, machine, wheel, rope, gun, rock, log
scenery: building, wall, door, window, curtain, floor, stairs, road, grass, water, sky, snow, sand, mountain, shadow, smoke, text, logo, blur
