// Images in messages. Each is a `name` and a data `url`.

import { element } from "./dom.js";

export const imageElement = ({ name, url }) => element("img", { src: url, alt: name });

export function readImage(file) {
  return new Promise((resolve, reject) => {
    if (file.type && !file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** Fills an element with previews. A click on one calls back with the other images. */
export function showPreviews(holder, images, onRemove) {
  const preview = (image) => {
    const onclick = () => onRemove(images.filter((other) => other !== image));
    return element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, imageElement(image));
  };
  holder.replaceChildren(...images.map(preview));
}
