kind: folder
exif: true
